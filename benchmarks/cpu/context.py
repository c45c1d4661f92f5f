"""The 2B's decode at a long context, ours and then llama.cpp's. Each reads its prompt once, as that takes minutes."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.cpu import decoders, shapes
from benchmarks.processes import run
from vlmchat import machine
from vlmchat.backends.cpu import library

MODEL = "qwen3-vl-2b"


def ours(work: Path, options: argparse.Namespace) -> list[float]:
    runner, _ = shapes.load(shapes.checkpoint(MODEL, work), "4bit", work / "4bit")
    return [row["decode"] for row in decoders.ours(runner, options.context, options.steps, [1] * options.rounds)]


def llama_cpp(work: Path, options: argparse.Namespace) -> list[float]:
    sizes = "-p", 0, "-n", options.steps, "-d", options.context, "-r", options.rounds, "-t", machine.cores()
    file, flash = shapes.gguf_file(MODEL, work, "Q4_K_M"), int(options.flash == "on")
    finished = run(decoders.program("llama-bench", options.llama), "-m", file, *sizes, "-fa", flash, "-o", "json")
    return json.loads(finished.stdout)[0]["samples_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=7500, help="its tokens")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flash", default="off", choices=["on", "off"], help="llama.cpp's setting")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs, if not on the PATH")
    parser.add_argument("--keep", type=Path, help="keep the model's files here, and use those that are there")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        rounds = {"vlmchat 4bit": ours(work, options)}
        rounds[f"llama.cpp Q4_K_M, flash attention {options.flash}"] = llama_cpp(work, options)
    results = {
        "machine": f"{machine.cpu_name()}, {machine.cores()} cores",
        "kernels": library.chosen_variant(),
        "context": options.context,
        "medians": {name: median(rates) for name, rates in rounds.items()},
        "rounds": rounds,
    }
    print(json.dumps(results, indent=1))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
