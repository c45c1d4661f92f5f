"""python -m benchmarks.gpu --json FILE. Exits with 1 if a part fails or an accuracy check does not hold."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu import backend, reference
from benchmarks.gpu.models import MODELS, USUAL
from vlmchat import machine
from vlmchat.backends.cuda.build import TUNING_S

WEIGHTS = ["full", "8bit", "4bit"]
PARTS = ["eager", "compiled", *WEIGHTS]


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def outcome(future: Future) -> dict:
    """A part that fails does not cost the others their figures."""
    try:
        return future.result()
    except Exception as error:
        traceback.print_exc()
        return {"error": repr(error)}


def alone(work, *arguments) -> dict:
    """In a process of its own, so that memory and load time owe nothing to earlier parts."""
    with new_process() as process:
        return outcome(process.submit(work, *arguments))


def compared(ours: dict, weights: str, theirs: dict, card: dict) -> dict:
    """Shares of the memory limit, ratios to transformers, and the verdict on accuracy."""
    # The yardstick is what bfloat16 costs transformers itself. Packed weights are other weights, so for them only
    # the kernels are checked here, against plain PyTorch; `benchmarks.gpu.quality` measures the packing.
    yardstick = theirs["logit_error"]
    found = {
        "share_of_limit": ours["tokens_per_s"] * ours["bytes_a_token"] / card["copy_bytes_per_s"],
        "share_of_limit_at_8k": ours["tokens_per_s_at_8k"] * ours["bytes_a_token_at_8k"] / card["copy_bytes_per_s"],
        "accurate": ours["running_ahead_changes_nothing"]
        and ours["logit_distance_to_plain"] < 2 * yardstick
        and (weights != "full" or ours["logit_error"] < 1.25 * yardstick),
    }
    if "first_token_s" in theirs:
        found["first_token_speedup"] = theirs["first_token_s"] / ours["first_token_s"]
        found["resized_first_token_speedup"] = theirs["resized_first_token_s"] / ours["resized_first_token_s"]
    if "compiled_tokens_per_s" in theirs:
        found["speedup_over_compiled"] = ours["tokens_per_s"] / theirs["compiled_tokens_per_s"]
    return found


def run(options, scratch: Path, results: dict) -> None:
    """Only work that is not timed runs side by side: seeding, and transformers' compiling during our builds."""
    started = time.perf_counter()

    def record(name: str, part: str, figures: dict) -> None:
        results["models"].setdefault(name, {}).setdefault(part, {}).update(figures)
        results["run_s"] = time.perf_counter() - started
        options.json.write_text(json.dumps(results, indent=1) + "\n")
        shown = {key: round(value, 4) if isinstance(value, float) else value for key, value in figures.items()}
        shown.pop("settings", None)
        print(f"{results['run_s']:.0f} s: {name}, {part}: {shown}", flush=True)

    def start(work) -> dict[str, Future]:
        return {name: process.submit(work, name, scratch / name) for name, process in processes.items()}

    def finish(futures: dict[str, Future]) -> None:
        for name, future in futures.items():
            record(name, "transformers", outcome(future))

    processes = {name: new_process() for name in options.models}
    engines = [(name, weights) for name in options.models for weights in WEIGHTS if weights in options.parts]
    results["card"] = alone(reference.card)
    finish(start(reference.seed))
    compiling = start(reference.compile_step) if "compiled" in options.parts else {}
    for name, weights in engines:
        record(name, weights, alone(backend.build_engine, name, scratch / name, weights, options.tuning_s))
    finish(compiling)
    for name, process in processes.items():
        for part, work in ("compiled", reference.time_compiled), ("eager", reference.time_eager):
            finish({name: process.submit(work, name, scratch / name)} if part in options.parts else {})
        process.shutdown()
    for name, weights in engines:
        ours, theirs = alone(backend.measure, name, scratch / name, weights), results["models"][name]["transformers"]
        measured = "error" not in ours and "logit_error" in theirs
        record(name, weights, ours | (compared(ours, weights, theirs, results["card"]) if measured else {}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=USUAL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tuning-s", type=float, default=TUNING_S, help="the time limit of each engine's tuning")
    options = parser.parse_args()
    versions = {name: version(name) for name in ("torch", "triton", "transformers")}
    results = {"version": 1, "weights": "seeded", "software": versions, "cpu": machine.cpu_name(), "models": {}}
    with tempfile.TemporaryDirectory(prefix="vlmchat-bench-") as scratch:
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/kernels"
        multiprocessing.set_forkserver_preload([backend.__name__, reference.__name__])
        run(options, Path(scratch), results)
    parts = [figures for model in results["models"].values() for figures in model.values()]
    return int(any("error" in figures or not figures.get("accurate", True) for figures in parts))


if __name__ == "__main__":
    sys.exit(main())
