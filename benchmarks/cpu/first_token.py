"""The starter's first token about a photo of 13 tiles, from this checkout and others in turn, in fresh processes."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.cpu import pictures, shapes
from benchmarks.cpu.decoders import medians
from benchmarks.processes import run
from vlmchat import machine
from vlmchat.backends.cpu import library

HERE = Path(__file__).parents[2]


def ask(checkout: Path, home: Path, model: Path, photo: Path, *, seeded: bool) -> dict[str, float]:
    """On the checkout's default engine for a CPU."""
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    settings = f"PYTHONPATH={path}", f"VLMCHAT_HOME={home}", "VLMCHAT_KEEP_ALIVE=0", "CUDA_VISIBLE_DEVICES="
    backend = "cpu" if (checkout / "vlmchat/backends/cpu").exists() else "onnx"
    flags = "-m", model, "--backend", backend, "--detail", "high", "--temperature", 0, "--max-tokens", 32, "--json"
    command = sys.executable, "-P", "-m", "vlmchat", "ask", photo, "Describe this picture in detail.", *flags
    answer = json.loads(run("env", *settings, *command).stdout)
    if answer["usage"]["cached_tokens"] or not (seeded or "coffee" in answer["text"]):
        raise SystemExit(f"This is no cold answer about a cup of coffee: {answer}")
    return answer["timings"] | {"prompt_tokens": answer["usage"]["prompt_tokens"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", help="of other versions")
    parser.add_argument("--model", type=Path, help="a folder with the starter")
    parser.add_argument("--seeded", action="store_true", help="that folder has seeded weights, so no answer is checked")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    checkouts = {"now": HERE} | {each.name: each.resolve() for each in options.checkouts}
    rounds, results = {name: [] for name in checkouts}, {}
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or shapes.checkpoint("starter", Path(scratch))
        pictures.photo().save(photo := Path(scratch, "photo.jpg"), quality=90)
        for _ in range(options.rounds):
            for name, checkout in checkouts.items():
                rounds[name].append(ask(checkout, Path(scratch, name), model, photo, seeded=options.seeded))
                print(name, rounds[name][-1], file=sys.stderr)
            results = {
                "machine": f"{machine.cpu_name()}, {machine.cores()} cores",
                "kernels": library.chosen_variant(),
                "weights": "seeded" if options.seeded else "real",
                "medians": {name: medians(rows) for name, rows in rounds.items()},
            }
            if options.json:
                options.json.write_text(json.dumps(results | {"rounds": rounds}, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
