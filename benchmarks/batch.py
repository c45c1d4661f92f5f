"""`batch --detail low` against a loop of warm asks, and its memory over many pictures."""

import argparse
import json
import random
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean

import psutil
from PIL import Image, ImageDraw, ImageFont

from benchmarks.cpu.pictures import sample
from benchmarks.processes import VLMCHAT, fresh_home, run
from vlmchat.models import catalogue

QUESTION = "Read the word on the sign, then describe this picture in great detail, in several long paragraphs."
TOKENS = 128
PHOTOS = {"coffee.png": "coffee", "chelsea.png": r"\bcat\b", "astronaut.png": "woman|astronaut", "rocket.jpg": "rocket"}
"""Each photo, and what a description of it says."""
LEAST_RIGHT = 0.85
"""The starter model misses a few. Rows that were mixed up would be right a quarter of the time."""
WORDS = ["HOTEL", "TAXI", "EXIT", "MUSEUM", "BAKERY", "GARAGE", "POLICE"]


def draw(folder: Path, count: int) -> dict[Path, str]:
    """Different parts of photos, each with a word on a sign. Returns each file's subject."""
    folder.mkdir()
    photos, subjects = [sample(f"skimage/{name}") for name in PHOTOS], {}
    for number in range(count):
        chance, photo = random.Random(number), photos[number % len(photos)]
        part = [chance.uniform(0, 40), chance.uniform(0, 40), photo.width - chance.uniform(0, 40), photo.height]
        image = photo.resize((1024, 768), Image.Resampling.BILINEAR, tuple(part))
        file, pen = folder / f"{number}.jpg", ImageDraw.Draw(image)
        subjects[file] = list(PHOTOS.values())[number % len(PHOTOS)]
        pen.rectangle((212, 600, 812, 750), "white")
        pen.text((512, 675), WORDS[number % len(WORDS)], "black", ImageFont.load_default(110), anchor="mm")
        image.save(file, quality=90)
    return subjects


def summary(name: str, seconds: float, answers: list[dict], subjects: dict[Path, str]) -> float:
    """The subject is the accuracy check: neighbouring rows show different things."""
    texts = [answer["text"].lower() for answer in answers]
    right = sum(bool(re.search(subject, text)) for text, subject in zip(texts, subjects.values(), strict=False))
    full = sum(answer["finish_reason"] == "length" for answer in answers)
    print(
        f"{name}: {len(answers)} pictures, {seconds / len(answers):.2f} s each; {full} reach {TOKENS} tokens, ", end=""
    )
    print(f"{mean(map(len, texts)):.0f} characters on average, {right} name their own picture's subject", flush=True)
    if right < LEAST_RIGHT * len(answers):
        raise SystemExit(f"Wanted: at least {LEAST_RIGHT:.0%} that name their subject.")
    return seconds / len(answers)


def speed(model: str, count: int, loop_count: int) -> None:
    flags = "-m", model, "-q", QUESTION, "--detail", "low", "--temperature", 0, "--max-tokens", TOKENS

    def warm_up() -> None:
        """A new worker, so that neither side finds the other's pictures in a cache."""
        run(*VLMCHAT, "stop")
        run(*VLMCHAT, "ask", "Hello", "-m", model, "--max-tokens", 1)

    with fresh_home(keep_alive_s=300) as home:
        subjects = draw(home / "pictures", count)
        warm_up()
        asks = [run(*VLMCHAT, "ask", file, *flags, "--json") for file in list(subjects)[:loop_count]]
        loop_s = summary("loop", sum(ask.seconds for ask in asks), [json.loads(ask.stdout) for ask in asks], subjects)
        warm_up()
        finished = run(*VLMCHAT, "batch", home / "pictures", *flags, "--out", home / "out.jsonl")
        rows = [json.loads(line) for line in (home / "out.jsonl").read_text().splitlines()]
        print(f"batch is {loop_s / summary('batch', finished.seconds, rows, subjects):.2f} times as fast")


def memory(model: str, count: int) -> None:
    """The peak within each tenth of the run, for the command and for its worker."""
    with fresh_home() as home:
        draw(home / "pictures", count)
        run(*VLMCHAT, "build", model)
        out, peaks = home / "out.jsonl", {}
        flags = ["-m", model, "-q", QUESTION, "--detail", "low", "--max-tokens", "16", "--out", out]
        command = psutil.Popen([*VLMCHAT, "batch", home / "pictures", *flags], stderr=subprocess.DEVNULL)
        while command.poll() is None:
            time.sleep(0.2)
            with suppress(psutil.Error, FileNotFoundError):
                tenth = min(10 * out.read_bytes().count(b"\n") // count, 9)
                now = command.memory_info().rss, sum(each.memory_info().rss for each in _workers(home))
                peaks[tenth] = tuple(map(max, now, peaks.get(tenth, now)))
        if command.returncode or out.read_bytes().count(b"\n") != count:
            raise SystemExit(f"The batch ended with {command.returncode}.")
    for tenth, (host, worker) in peaks.items():
        print(f"up to row {(tenth + 1) * count // 10}: command {host / 1e6:.0f} MB, worker {worker / 1e6:.0f} MB")


def _workers(home: Path) -> list[psutil.Process]:
    """A worker is no child of the command that starts it, but it keeps that command's home."""
    return [
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if "vlmchat.worker" in (each.info["cmdline"] or ())
        and (each.info["environ"] or {}).get("VLMCHAT_HOME") == str(home)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("--model", default=catalogue.STARTER)
    parser.add_argument("--pictures", type=int, help="default: 100 for speed, 1000 for memory")
    parser.add_argument("--loop", type=int, help="time the loop on only this many of the pictures")
    options = parser.parse_args()
    if options.part == "speed":
        speed(options.model, options.pictures or 100, options.loop or options.pictures or 100)
    else:
        memory(options.model, options.pictures or 1000)
