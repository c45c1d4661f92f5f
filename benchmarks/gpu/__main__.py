"""python -m benchmarks.gpu --json FILE. Exits with 1 if a part fails or an accuracy check does not hold."""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu import backend, reference
from benchmarks.gpu.models import MODELS, USUAL
from vlmchat import machine

WEIGHTS = ["full", "8bit", "4bit"]
SEQUENCES = {True: [2, 4, 8, 32, 64], False: [8]}
"""For a checkpoint, and for a GGUF file."""
SMALLER_CARDS = {"qwen3.5-27b": (24, 16), "qwen3.5-35b-a3b": (12,)}
GGUF_YARDSTICK = 0.05


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def outcome(future: Future) -> dict:
    """A part that fails does not cost the others their figures."""
    try:
        return future.result()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": repr(error)}


def alone(work, *arguments) -> dict:
    """In a process of its own, so that memory and load time owe nothing to earlier parts."""
    with new_process() as process:
        return outcome(process.submit(work, *arguments))


def compared(ours: dict, weights: str, theirs: dict, card: dict) -> dict:
    """The share of the memory limit, and the verdict on accuracy."""
    # The yardstick is what bfloat16 costs transformers itself. Quantized weights are other weights, so for them only
    # the kernels are checked here, against plain PyTorch; `benchmarks.gpu.quality` measures the quantization.
    yardstick = theirs.get("logit_error", GGUF_YARDSTICK)
    distance = ours.get("experts_distance", max(ours["logit_distance_to_plain"], ours["logit_distance_batched"]))
    return {
        "share_of_limit": ours["tokens_per_s"] * ours["bytes_a_token"] / card["copy_bytes_per_s"],
        "accurate": distance < 2 * yardstick and (weights != "full" or ours["logit_error"] < 1.25 * yardstick),
    }


class Results:
    """A file keeps what it has of other models, as all of them together do not fit one card."""

    def __init__(self, file: Path) -> None:
        self._file, self.all = file, json.loads(file.read_text()) if file.exists() else {"models": {}}
        versions = {name: version(name) for name in ("torch", "triton", "transformers")}
        self.all |= {"version": 3, "weights": "seeded", "software": versions, "cpu": machine.cpu_name()}

    def record(self, name: str, part: str, figures: dict) -> None:
        self.all["models"].setdefault(name, {}).setdefault(part, {}).update(figures)
        self._file.write_text(json.dumps(self.all, indent=1) + "\n")
        print(time.strftime("%X"), name, part, figures, flush=True)


def prepare(cases: list[tuple[str, str]], scratch: Path, results: Results) -> None:
    """What is not timed runs side by side."""

    def side_by_side(work, cases) -> None:
        with ExitStack() as stack:
            futures = [
                stack.enter_context(new_process()).submit(work, name, scratch / name, *rest) for name, *rest in cases
            ]
            for (name, *rest), future in zip(cases, futures, strict=True):
                results.record(name, rest[0] if rest else "transformers", outcome(future))

    results.all["models"] |= {name: {} for name, _ in cases}
    side_by_side(reference.seed, [(name,) for name in dict(cases)])
    side_by_side(backend.build_engine, cases)
    side_by_side(backend.accuracy, cases)


def measure(cases: list[tuple[str, str]], scratch: Path, results: Results, llama: Path | None) -> None:
    record, card = results.record, alone(reference.card)
    results.all["card"] = card
    for name, weights in cases:
        case, sequences = (name, scratch / name, weights), SEQUENCES[bool(MODELS[name].tiny)]
        record(name, weights, alone(backend.measure, *case, sequences))
        if "error" not in (parts := results.all["models"][name])[weights]:
            record(name, weights, compared(parts[weights], weights, parts["transformers"], card))
        if llama:
            record(name, f"llama.cpp {weights}", alone(reference.llama_cpp, llama, *case, sequences, backend.STEPS))
        for gigabytes in SMALLER_CARDS.get(name, ()):
            record(name, f"in {gigabytes} GB", alone(backend.on_a_smaller_card, *case, gigabytes * 10**9))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=USUAL)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--llama", type=Path, help="the folder of llama-batched-bench, built for CUDA")
    options = parser.parse_args()
    # A GGUF file runs as it is, which is what `8bit` means for it.
    cases = [(name, each) for name in options.models for each in (options.weights if MODELS[name].tiny else ["8bit"])]
    results = Results(options.json)
    with tempfile.TemporaryDirectory(prefix="vlmchat-bench-") as scratch:
        multiprocessing.set_forkserver_preload([backend.__name__, reference.__name__])
        prepare(cases, Path(scratch), results)
        measure(cases, Path(scratch), results, options.llama)
    parts = [figures for name in options.models for figures in results.all["models"][name].values()]
    return int(any("error" in figures or not figures.get("accurate", True) for figures in parts))


if __name__ == "__main__":
    sys.exit(main())
