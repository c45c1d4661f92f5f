"""Build and answer on the CPU at Qwen3-VL-2B's shape, with seeded weights: time, peak memory and decode speed."""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.gpu import models
from benchmarks.processes import VLMCHAT, fresh_home, run
from vlmchat.backends.limits import cpu_decode_limit, read_rate
from vlmchat.families import open_family
from vlmchat.models import engines, store

MODEL = models.MODELS["qwen3-vl-2b"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="8bit", choices=["full", "8bit", "4bit"])
    parser.add_argument("--check", action="store_true", help="also compare with transformers, which needs 12 GB")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    with fresh_home() as home:
        folder, picture = home / "seeded", home / "noise.png"
        models.write(MODEL, folder, "cpu")
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)).save(picture)
        flags = "--backend", "onnx", "--weights", options.weights
        build = run(*VLMCHAT, "build", folder, *flags)
        ask = run(*VLMCHAT, "ask", picture, "a cat", "-m", folder, *flags, "--max-tokens", 48, "--json")
        answer, (engine,) = json.loads(ask.stdout), engines.installed(store.require(str(folder)))
        limit = cpu_decode_limit(open_family(folder), options.weights, answer["usage"]["prompt_tokens"], read_rate())
        results = {
            "engine_gb": engine.size_bytes / 1e9,
            "build_s": build.seconds,
            "build_peak_gb": build.peak_bytes / 1e9,
            "ask_peak_gb": ask.peak_bytes / 1e9,
            **answer["usage"],
            **answer["timings"],
            "decode_limit_tokens_per_s": limit,
        }
        print(json.dumps(results, indent=1), flush=True)
        if options.check:
            print(run(*VLMCHAT, "build", folder, *flags, "--check").stdout)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
