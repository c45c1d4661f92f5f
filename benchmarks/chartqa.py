"""The starter model's ChartQA score at each --detail: python -m benchmarks.chartqa FOLDER

FOLDER holds the pictures, `questions.jsonl` (file, question, answer) and `prompt.txt`, which has {} for the question.
It runs on the `cuda` back end, also for the tiles that `auto` takes on a CPU. With --batch it scores default settings
through the worker instead, as `batch` asks its rows and one at a time. ChartQA is by Masry et al., 2022.
"""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from statistics import mean, stdev

from vlmchat.backends.cuda import BACKEND
from vlmchat.chat.batch.asking import GPU_IN_FLIGHT
from vlmchat.chat.service import ChatService
from vlmchat.engine.generation import Generation
from vlmchat.engine.loop import EngineLoop
from vlmchat.events import Text
from vlmchat.families import open_family
from vlmchat.models import catalogue, download
from vlmchat.pictures.load import load
from vlmchat.request import ModelOptions, Request, ResolvedModel, Sampling, Turn

SETTINGS = {
    "high": ("high", "cuda"),
    "auto on a GPU": ("auto", "cuda"),
    "auto on a CPU": ("auto", "cpu"),
    "low": ("low", "cuda"),
}
"""The detail, and the device whose tile budget applies."""
SAMPLING = Sampling(24, temperature=0.0)


def is_right(given: str, label: str) -> bool:
    """Relaxed accuracy: the same text, or a number within 5%."""
    given, label = (text.strip().rstrip(".").lower() for text in (given, label))
    try:
        number, wanted = (float(text.rstrip("%").replace(",", "")) for text in (given, label))
    except ValueError:
        return given == label
    return abs(number - wanted) <= 0.05 * abs(wanted)


class _Answer(Generation):
    def __init__(self, family, prompt):
        super().__init__(prompt, SAMPLING)
        self._ends = family.end_tokens

    def add(self, token: int) -> bool:
        return token not in self._ends and super().add(token)


def answers(loop: EngineLoop, prompts) -> list[str]:
    family, runs, running = loop.runner.family, [], []
    for prompt in prompts:
        runs.append(run := _Answer(family, prompt))
        loop.add(run)
        running.append(run)
        while len(running := [each for each in running if not each.ended]) >= loop.runner.max_sequences:
            loop.step()
    while loop.busy:
        loop.step()
    assert not any(run.error for run in runs), next(run.error for run in runs if run.error)
    return [family.text.decode(run.tokens) for run in runs]


def read_questions(folder: Path) -> list[dict]:
    """Each with its `turn`."""
    picture, template = (
        lru_cache(None)(lambda name: load(folder / name).pictures),
        (folder / "prompt.txt").read_text("utf-8"),
    )
    rows = [json.loads(line) for line in (folder / "questions.jsonl").read_text("utf-8").splitlines()]
    return [row | {"turn": Turn.of("user", template.format(row["question"]), picture(row["file"]))} for row in rows]


def compared(given: list[str], baseline: list[str], rows: list[dict]) -> dict:
    """The loss against the baseline is taken question by question, which has far less noise than two totals."""
    marks, base = (
        [100 * is_right(text, row["answer"]) for text, row in zip(texts, rows, strict=True)]
        for texts in (given, baseline)
    )
    losses = [theirs - own for theirs, own in zip(base, marks, strict=True)]
    return {"score": mean(marks), "loss": mean(losses), "standard_error": stdev(losses) / len(rows) ** 0.5}


async def worker_answers(rows: list[dict], weights: str, in_flight: int, *, background: bool) -> list[str]:
    choice, seats = ModelOptions(catalogue.STARTER, weights=weights), asyncio.Semaphore(in_flight)
    async with ChatService() as service:

        async def ask(row: dict) -> str:
            async with seats:
                events = service.answer(choice, Request((row["turn"],), sampling=SAMPLING), background=background)
                return "".join([event.text async for event in events if isinstance(event, Text)])

        return await asyncio.gather(*map(ask, rows))


def score_batch(rows: list[dict], weights: str) -> dict:
    """The command has one question for all its files, so these go to the call that it makes for each row."""
    batch = asyncio.run(worker_answers(rows, weights, GPU_IN_FLIGHT, background=True))
    alone = asyncio.run(worker_answers(rows, weights, 1, background=False))
    results = {"batch": compared(batch, alone, rows), "alone": compared(alone, alone, rows)}
    print(results, f"{sum(map(str.__eq__, batch, alone))} answers are the same")
    return results


def score(loop: EngineLoop, rows: list[dict]) -> dict:
    family, given, results = loop.runner.family, {}, {}
    for name, (detail, device) in SETTINGS.items():
        started = time.perf_counter()
        prompts = [family.prompt(Request((row["turn"],), detail=detail), device) for row in rows]
        given[name] = answers(loop, prompts)
        tiles = mean(sum(slot.layout.tiles for slot in prompt.slots) for prompt in prompts)
        results[name] = compared(given[name], given["high"], rows) | {"tiles": tiles}
        print(name, results[name], f"in {time.perf_counter() - started:.0f} s", flush=True)
    return results


def score_details(rows: list[dict], weights: str) -> dict:
    model = download.pull(catalogue.STARTER, lambda event: None)
    family = open_family(model.folder)
    target = ResolvedModel(model.name, str(model.folder), model.revision, "cuda", "cuda", weights)
    with tempfile.TemporaryDirectory() as engine:
        BACKEND.build(family, target, Path(engine), lambda event: None)
        with closing(EngineLoop(BACKEND.load(family, target, Path(engine)))) as loop:
            return score(loop, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", choices=["full", "8bit", "4bit"], default="full")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--batch", action="store_true")
    options = parser.parse_args()
    rows, weights = read_questions(options.folder), options.weights
    results = score_batch(rows, weights) if options.batch else score_details(rows, weights)
    if options.json:
        options.json.write_text(
            json.dumps({"version": 1, "questions": len(rows), "settings": results}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
