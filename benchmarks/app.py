"""The app's three latencies, as seen from outside a pseudo-terminal: python -m benchmarks.app [PART...]

Each time runs from a write to the terminal until the expected text comes back from it.
"""

import compileall
import json
import os
import random
import re
import statistics
import sys
from pathlib import Path

import psutil
from PIL import Image, ImageDraw, ImageFont

from benchmarks.processes import VLMCHAT, fresh_home, run
from tests.tui.terminal import Terminal
from vlmchat import machine, settings
from vlmchat.chat.history import Chat, History, SavedTurn
from vlmchat.models import store
from vlmchat.models.catalogue import STARTER
from vlmchat.request import Turn

PROMPT = "type / for commands"
LAUNCHES = 7
WORDS = ("HARBOR", "GARDEN", "WINTER", "PLANET", "MARKET", "SILVER")
FILLER = ("the", "red", "sign", "stands", "beside", "a", "long", "road", "under", "**grey**", "`clouds`")


def launch() -> None:
    """Until the input is drawn, and until a key that is typed then has come back."""
    times: dict[str, list[float]] = {"first paint": [], "a usable input": []}
    for _ in range(LAUNCHES):
        with Terminal() as terminal:
            times["first paint"].append(terminal.wait_for(PROMPT) - terminal.started)
            terminal.send("§")
            times["a usable input"].append(terminal.wait_for("§") - terminal.started)
            terminal.wait_for("cpu · 8bit")
            terminal.quit()
        run(*VLMCHAT, "stop")
    for name, each in times.items():
        print(f"launch to {name}: median {statistics.median(each):.3f} s, {min(each):.3f} to {max(each):.3f} s")


def _photo(folder: Path, index: int) -> Path:
    """Camera-sized, with a red word that the model has to read."""
    image = Image.linear_gradient("L").resize((2048, 1536)).point(lambda value: 190 + value // 4).convert("RGB")
    ImageDraw.Draw(image).text((1024, 768), WORDS[index], "red", ImageFont.load_default(300), anchor="mm")
    image.save(path := folder / f"{index}.jpg")
    return path


def _ask(terminal: Terminal, question: str, expected: str, picture: Path | None = None) -> float:
    """Until the right word is on screen, which is never before the first token."""
    terminal.send(question + (f" {picture}" if picture else ""))
    terminal.idle(0.5)
    sent = terminal.send("\r")
    seconds = terminal.wait_for(f"(?i)\\b{expected}\\b", 30) - sent
    terminal.wait_for("first token")
    terminal.idle(0.3)
    return seconds


def first_token(home: Path) -> None:
    settings.update(temperature=0, max_tokens=12)
    question = "Which word is written here?"
    times: dict[str, list[float]] = {"fresh picture": [], "picture attached earlier": [], "follow-up": []}
    with Terminal() as terminal:
        terminal.wait_for("cpu · 8bit")
        for index in range(0, len(WORDS), 2):
            times["fresh picture"].append(_ask(terminal, question, WORDS[index], _photo(home, index)))
            times["follow-up"].append(_ask(terminal, "What colour are its letters? One word.", "red"))
            terminal.send("\x0e")
            terminal.idle(0.3)
            terminal.paste(_photo(home, index + 1))
            terminal.idle(1.25 * times["fresh picture"][-1])
            times["picture attached earlier"].append(_ask(terminal, question, WORDS[index + 1]))
            terminal.send("\x0e")
            terminal.idle(0.3)
        terminal.quit()
    fresh = statistics.median(times["fresh picture"])
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"Enter to first word, {name}: median {median:.2f} s, {median / fresh:.0%} of fresh")


def _markdown(parts: int, rng: random.Random) -> str:
    def words(count: int) -> str:
        return " ".join(rng.choices(FILLER, k=count))

    kinds = [
        lambda: words(120),
        lambda: "\n".join(f"{number}. {words(10)}" for number in range(1, 61)),
        lambda: "| a | b | c |\n|---|---|--:|\n" + "\n".join(f"| {words(2)} | {words(3)} | {n} |" for n in range(30)),
        lambda: "```python\n" + "\n".join(f"total_{n} = sum(prices[:{n}])  # so far" for n in range(30)) + "\n```",
    ]
    return "\n\n".join(kinds[part % len(kinds)]() for part in range(parts))


def echo(home: Path) -> None:
    """A scripted back end speaks through the real worker, with the starter model's tokenizer."""
    rng = random.Random(0)
    turns = [
        Turn.of("assistant", _markdown(2, rng)) if n % 2 else Turn.of("user", f"Question {n}?") for n in range(200)
    ]
    History().save(Chat([SavedTurn(turn) for turn in turns]))
    script = {"answer": _markdown(20, rng) + "\n\nFINIS", "context_tokens": 400_000}
    (home / "script.json").write_text(json.dumps(script))
    settings.update(max_tokens=50_000)
    env = os.environ | {"VLMCHAT_BACKENDS": "benchmarks.paced", "PYTHONPATH": str(Path(__file__).parents[1])}
    times = []
    with Terminal("-c", "-m", str(store.require(STARTER).folder), env=env, size=(120, 40)) as terminal:
        terminal.wait_for("paced · cpu")
        terminal.idle(2)
        terminal.send("Go on.\r")
        terminal.wait_for("Reading")
        terminal.idle(1)
        process = psutil.Process(terminal.process.pid)
        process.cpu_percent()
        while b"FINIS" not in terminal.output:
            key = chr(0x4E00 + len(times))  # Never seen before, so only its echo can match.
            sent = terminal.send(key)
            times.append(terminal.wait_for(key) - sent)
            terminal.idle(rng.uniform(0.03, 0.12))
        busy = process.cpu_percent()
        terminal.idle(1)
        rate = re.findall(r"(\d+) tokens/s", terminal.output.decode(errors="replace"))[-1]
        terminal.quit()
    stored = History().latest()
    assert stored and len(stored.turns) == 202 and stored.turns[-1].text == script["answer"], "the answer was altered"
    median, high = statistics.median(times) * 1000, statistics.quantiles(times, n=20)[-1] * 1000
    print(
        f"key echo at {rate} tokens/s after 200 turns: median {median:.0f} ms, 95th percentile {high:.0f} ms,"
        f" worst {max(times) * 1000:.0f} ms, of {len(times)} keys; the app used {busy:.0f}% of a core"
    )


def main() -> None:
    parts = sys.argv[1:] or ["launch", "echo", "first-token"]
    print(f"{machine.cpu_name()}, {machine.cores()} cores")
    compileall.compile_dir(Path(machine.__file__).parent, quiet=1)  # As installing the package does.
    with fresh_home() as home:
        run(*VLMCHAT, "build", STARTER, "--backend", "cpu")
        settings.update(device="cpu")
        if "launch" in parts:
            launch()
        if "echo" in parts:
            echo(home)
        if "first-token" in parts:
            run(*VLMCHAT, "stop")
            first_token(home)


if __name__ == "__main__":
    main()
