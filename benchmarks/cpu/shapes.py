"""Our decoder and llama.cpp's in turn: prefill, decode, and decode of 8 sequences. Also our engine's size and times."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import seeded_gguf
from benchmarks.cpu import decoders, gguf_files, seeded
from vlmchat import files, machine
from vlmchat.backends.cpu import BACKEND, library
from vlmchat.backends.cpu.runner import CpuRunner
from vlmchat.backends.limits import read_rate
from vlmchat.families import open_family
from vlmchat.models import catalogue, download
from vlmchat.request import ResolvedModel

MODELS = {
    "qwen3-vl-2b": {"4bit": "Q4_K_M", "8bit": "Q8_0"},
    "qwen3.5-4b": {"4bit": "Q4_K_M"},
    "starter": {"8bit": "Q8_0"},
}
"""For each of our precisions, llama.cpp's file. The 4B is that very file on both sides."""
Measure = Callable[[], dict[str, float]]


def checkpoint(model: str, work: Path) -> Path:
    if model == "starter":
        return download.pull(catalogue.STARTER, lambda event: None).folder
    if model == "qwen3.5-4b":
        return gguf_file(model, work, "Q4_K_M")
    if not (work / "model").exists():
        seeded.write_checkpoint(model, work / "model")
    return work / "model"


def gguf_file(model: str, work: Path, kind: str) -> Path:
    if not (path := work / f"{kind}.gguf").exists():
        if model == "starter":
            gguf_files.write_decoder(open_family(checkpoint(model, work)), path)
        elif model == "qwen3.5-4b":
            seeded_gguf.write(model, path)
        else:
            seeded_gguf.write_decoder(model, kind, path)
    return path


def _rates(rows: list[decoders.Rates], sequences: list[int]) -> dict[str, float]:
    decodes = {
        "decode" if count == 1 else f"decode_{count}": row["decode"] for count, row in zip(sequences, rows, strict=True)
    }
    return {"prefill": rows[0]["prefill"]} | decodes


def load(folder: Path, weights: str, engine: Path) -> tuple[CpuRunner, dict[str, float]]:
    """Our engine, which is built unless it is there, with its size and times."""
    target, figures = ResolvedModel("model", str(folder), "0", "cpu", "cpu", weights), {}
    if not (engine / "decoder.json").exists():
        engine.mkdir(exist_ok=True)
        started = time.perf_counter()
        BACKEND.build(open_family(folder), target, engine, lambda event: None)
        figures["build_s"] = time.perf_counter() - started
    started = time.perf_counter()
    runner = BACKEND.load(open_family(folder), target, engine)
    figures |= {"load_s": time.perf_counter() - started, "engine_gb": files.folder_bytes(engine) / 1e9}
    figures["decoder_gb"] = (engine / "decoder.data").stat().st_size / 1e9
    return runner, figures


def _ours(folder: Path, weights: str, engine: Path, options: argparse.Namespace) -> tuple[Measure, dict[str, float]]:
    runner, figures = load(folder, weights, engine)

    def measure() -> dict[str, float]:
        decoders.ours(runner, 1, 1, [1])  # llama.cpp warms up too
        return _rates(decoders.ours(runner, options.prompt, options.steps, options.sequences), options.sequences)

    return measure, figures


def _peer(folder: Path | None, file: Path, flash: str, options: argparse.Namespace) -> Measure:
    sizes = machine.cores(), options.prompt, options.steps, options.sequences
    return lambda: _rates(decoders.llama_cpp(folder, file, *sizes, flash), options.sequences)


def compare(work: Path, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    """The results so far, after each round."""
    folder, contenders, engines = checkpoint(options.model, work), {}, {}
    for weights in options.weights:
        contenders[f"vlmchat {weights}"], engines[weights] = _ours(folder, weights, work / weights, options)
        file = gguf_file(options.model, work, MODELS[options.model][weights])
        for build, flash in product(options.llama, options.flash):
            label = f" ({build.parent.name})" if build else ""
            contenders[f"llama.cpp{label} {file.stem}, flash attention {flash}"] = _peer(build, file, flash, options)
    rounds, read_rates = {name: [] for name in contenders}, []
    for _ in range(options.rounds):
        read_rates.append(read_rate() / 1e9)
        for name, measure in contenders.items():
            rounds[name].append({key: round(value, 1) for key, value in measure().items()})
            print(name, rounds[name][-1], file=sys.stderr)
        yield {
            "machine": f"{machine.cpu_name()}, {machine.cores()} cores",
            "kernels": library.chosen_variant(),
            **{key: getattr(options, key) for key in ("model", "prompt", "steps")},
            "read_gb_per_s": median(read_rates),
            "engines": engines,
            "medians": {name: decoders.medians(rows) for name, rows in rounds.items()},
            "rounds": rounds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-vl-2b", choices=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=["4bit", "8bit"], help="default: all that the model has")
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--sequences", type=int, nargs="+", help="default: 1 and 8, but 1 for the 4B")
    parser.add_argument("--flash", nargs="+", default=["on", "off"], choices=["on", "off"], help="llama.cpp's setting")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama", type=Path, nargs="+", default=[None], help="the bin folder of each llama.cpp build")
    parser.add_argument("--keep", type=Path, help="keep this model's files here, and use those that are there")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    options.weights = options.weights or list(MODELS[options.model])
    # llama.cpp's benchmark cannot copy a recurrent state to other sequences.
    options.sequences = options.sequences or ([1] if options.model == "qwen3.5-4b" else [1, 8])
    if not MODELS[options.model].keys() >= set(options.weights):
        parser.error(f"{options.model} is compared at {' and '.join(MODELS[options.model])} only")
    with tempfile.TemporaryDirectory() as scratch:
        (work := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for results in compare(work, options):
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps({key: value for key, value in results.items() if key != "rounds"}, indent=1))


if __name__ == "__main__":
    main()
