"""How often the right page of a long document is shown, how long choosing takes, and transcription's errors.

python -m benchmarks.documents text | reworded | scans | scale | public FILE.json | answers | transcribe [SOURCE]
"""

import argparse
import asyncio
import json
import pydoc_data.topics
import random
import re
import resource
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from tests.documents.drawn import book, lines, scanned
from vlmchat.chat.defaults import default_choice
from vlmchat.chat.service import ChatService
from vlmchat.documents.answering import Answering
from vlmchat.documents.model import Model
from vlmchat.events import Done, Seen
from vlmchat.families import open_family
from vlmchat.models import search_models, store
from vlmchat.pictures import edit, load
from vlmchat.request import Request, Sampling, Turn

PROSE = re.findall(r"[A-Za-z]+[,.]?", " ".join(pydoc_data.topics.topics.values()))
"""Python's own help, as running text."""
FACTS = [
    ("The Wi-Fi password for guests is {}.", "What is the wifi password?", "Guests must sign in at the desk."),
    ("Invoices are payable within {} days.", "When must an invoice be paid?", "Each invoice is filed by month."),
    ("The monthly rent amounts to {} euros.", "How much is the rent per month?", "Meetings are held monthly."),
    ("In an emergency, phone extension {}.", "Which number do I call in an emergency?", "Phones stay on silent."),
    ("The boiler has the serial number {}.", "What's the boiler's serial no.?", "The boiler is in the cellar."),
    ("Employees receive {} hours of annual leave.", "How much leave does an employee get?", "Employees wear a badge."),
    ("The insurance policy has a deductible of {}.", "What is the deductible?", "Insurance is renewed in May."),
    ("Bicycles are stored in room {}.", "Where can I store my bicycle?", "Paper is stored in the attic."),
    ("The warranty expires after {} cycles.", "How long does the warranty last?", "Keep the warranty card."),
    ("Late returns incur a penalty of {} cents.", "Is there a fine for returning it late?", "Do not arrive late."),
]
"""A fact, a question, and a decoy that stands on three other pages."""
REWORDED = [
    "How do I get on the internet?",
    "When is a bill due?",
    "What does the lease cost?",
    "Who do I ring after an accident?",
    "What identifies the heater?",
    "How much vacation do workers get?",
    "How much of a claim is not insured?",
    "Where do bikes go?",
    "How long is the guarantee?",
    "What is the overdue fee?",
]
"""The same questions, with no word of their fact."""
TEXT_PAGES = range(20, 301, 20)
SCAN_PAGES = [*[20] * 10, 25, 30, 40, 60, 300]
"""Mostly short, since each page takes seconds to read."""


def drawn(count: int, seed: int, page_lines: int = 40) -> tuple[list[str], list[tuple[str, int, str]]]:
    """Each page's text, and questions with their page and answer."""
    chance, pages, asked = random.Random(seed), [], []
    for _ in range(count):
        start = chance.randrange(len(PROSE) - 800)
        pages.append(textwrap.wrap(" ".join(PROSE[start : start + 800]), 88)[:page_lines])
    for fact, question, decoy in FACTS:
        (page, *others), value = chance.sample(range(count), 4), str(chance.randrange(100, 9999))
        for index, sentence in [(page, fact.format(value)), *((other, decoy) for other in others)]:
            pages[index].insert(chance.randrange(page_lines), sentence)
        asked.append((question, page + 1, value))
    return ["\n".join(page) for page in pages], asked


def as_scan(text: str, seed: int) -> Image.Image:
    """At 150 dpi, askew, blurred and grainy."""
    chance = np.random.default_rng(seed)
    page = edit.to_image(load.load_bytes(book([lines(text)]), "page").pictures[0]).convert("L").resize((1275, 1650))
    page = page.rotate(chance.uniform(-1.5, 1.5), Image.Resampling.BILINEAR, fillcolor=255)
    levels = np.asarray(page.filter(ImageFilter.GaussianBlur(0.6))) * 0.9 + chance.normal(10, 6, (1650, 1275))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


@cache
def _starter():
    return open_family(store.require("smolvlm-256m").folder)


async def _silent(request: Request):
    yield Done("stop", 0, 0, 0, 0, 0)


async def shown(pictures, question: str) -> tuple[int, ...]:
    """No model answers. Going through all pages counts as a miss."""
    model = Model(_starter(), "cpu", 8192, ask=_silent)
    async for event in Answering(
        Request((Turn.of("user", question, pictures),)), model, keep=False, offline=True
    ).events():
        if isinstance(event, Seen):
            return event.documents[0].pages
        if "goes through" in getattr(event, "text", ""):
            break
    return ()


async def recall(documents) -> None:
    hits = total = pages = 0
    for name, data, asked in documents:
        pictures, started = load.load_bytes(data, name, any_length=True).pictures, time.perf_counter()
        for question, right, *_ in asked:
            found = await shown(pictures, question)
            hit = bool(set(found) & set(np.atleast_1d(right)))
            hits, total, pages = hits + hit, total + 1, pages + len(found)
            if not hit:
                print(f"  missed: {question} is on {right}, shown {found}")
        print(f"{name}: {time.perf_counter() - started:.1f} s for {len(asked)} questions", flush=True)
    print(f"right page shown: {hits} of {total}, with {pages / total:.1f} pages a question")


def drawn_documents(options):
    for seed, count in enumerate((SCAN_PAGES if options.what == "scans" else TEXT_PAGES)[: options.count], 100):
        pages, asked = drawn(count, seed, options.lines)
        if options.what == "reworded":
            asked = [(question, page) for question, (_, page, _) in zip(REWORDED, asked, strict=True)]
        if options.what == "scans":
            yield f"scan of {count}", scanned([*map(as_scan, pages, range(count))], resolution=150), asked
        else:
            yield f"text of {count}", book([*map(lines, pages)]), asked


async def scale(folder: Path) -> None:
    """The first question's time, less that of drawing the pages, which naming them would cost too."""
    for count in (40, 300, 3000):
        pages, asked = drawn(count, 0)
        (path := folder / f"{count}.pdf").write_bytes(book([*map(lines, pages)]))
        pictures, times = load.load(path, any_length=True).pictures, []
        for _ in range(2):
            started = time.process_time()
            found = await shown(pictures, asked[0][0])
            times.append(time.process_time() - started)
        assert asked[0][1] in found
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{count} pages: choosing adds {times[0] - times[1]:.2f} s of CPU; again {times[1]:.2f} s; peak {peak} MB"
        )


async def answers(options) -> None:
    """The right page's picture alone, and with its text beside it."""
    documents = [drawn(20, seed, options.lines) for seed in range(options.count // len(FACTS) + 1)]
    cases = [(pages[page - 1], page, question, value) for pages, asked in documents for question, page, value in asked]
    async with ChatService() as service:
        *_, ready = [event async for event in service.load(default_choice())]
        model = await service.loaded_model(default_choice(), ready)

        async def is_right(text: str, page: int, question: str, value: str) -> list[bool]:
            picture, right = replace(load.load_bytes(book([lines(text)]), "page").pictures[0], origin=None), []
            for beside in ((), (f"Its text:\n{text}\n\n",)):
                turn = Turn("user", (f"Page {page} of 20:", picture, *beside, question))
                said, _ = await model.whole_answer(Request((turn,), sampling=Sampling(32, temperature=0)))
                right.append(value in re.findall(r"\d+", said.replace(",", "")))
            return right

        results = await asyncio.gather(*(is_right(*case) for case in cases[: options.count]))
    alone, with_text = np.sum(results, axis=0)
    print(f"right of {len(results)}: {alone} from the picture, {with_text} with its text beside it")


def edit_distance(one: str, other: str) -> int:
    letters, row = np.array([*map(ord, other)]), np.arange(len(other) + 1)
    for index, letter in enumerate(one, 1):
        row = np.concatenate([[index], np.minimum(row[1:] + 1, row[:-1] + (letters != ord(letter)))])
        row = np.minimum.accumulate(row - np.arange(len(row))) + np.arange(len(row))
    return int(row[-1])


def to_transcribe(options, folder: Path) -> tuple[list[Path], list[str]]:
    """Files of one page, and their text. The source is SROIE's `data` folder, or `text` for PDFs that are no scans."""
    if options.source not in (None, "text"):
        images = sorted(Path(options.source, "img").iterdir())[: options.count]
        boxes = [Path(options.source, "box", f"{image.stem}.csv").read_text().splitlines() for image in images]
        return images, [" ".join(line.split(",", 8)[8] for line in each if line) for each in boxes]
    truths = drawn(20, 0, options.lines)[0][: options.count]
    paths = [folder / f"{index}.pdf" for index in range(len(truths))]
    for seed, (path, truth) in enumerate(zip(paths, truths, strict=True)):
        path.write_bytes(book([lines(truth)]) if options.source else scanned([as_scan(truth, seed)], resolution=150))
    return paths, truths


def transcribe(options, folder: Path) -> None:
    """Case, white space and Markdown's marks are not counted. The time is the whole command's."""
    paths, truths = to_transcribe(options, folder)
    command = [sys.executable, "-m", "vlmchat", "transcribe", *paths, *["-m", options.model] * bool(options.model)]
    command += ["--max-tokens", options.max_tokens] * bool(options.max_tokens)
    started = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    seconds = time.perf_counter() - started
    said = re.split(r"(?m)^<!-- .*, page \d+ -->$", output)[1:]
    if options.out:
        options.out.write_text(output)

    def plain(text: str) -> str:
        return re.sub(r"(?m)^> \*\*This page is incomplete.*|<!--.*?-->|---|[\s#|*\\]", "", text).upper()

    errors = [edit_distance(plain(text), plain(truth)) for text, truth in zip(said, truths, strict=True)]
    lengths = [len(plain(truth)) for truth in truths]
    print(f"errors {errors} in {lengths}: {sum(errors) / sum(lengths):.1%}; {len(paths) / seconds:.3f} pages/s")
    print(f"marked as incomplete: {output.count('This page is incomplete')} of {len(paths)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["text", "reworded", "scans", "scale", "public", "answers", "transcribe"])
    parser.add_argument("source", nargs="?", help="public: {PDF's path: [[question, pages], ...]} as a JSON file")
    parser.add_argument("--count", type=int, default=15, help="documents, or pages for answers and transcribe")
    parser.add_argument("--lines", type=int, default=40, help="on a page")
    parser.add_argument("--model", help="that transcribes, in place of the default")
    parser.add_argument("--max-tokens", help="that the model may write of a page")
    parser.add_argument("--out", type=Path, help="keep the transcription here")
    options = parser.parse_args()
    needed = {"scans": [search_models.EMBEDDING, search_models.OCR], "transcribe": []}
    for files in needed.get(options.what, [search_models.EMBEDDING]):
        search_models.pull(files, lambda _: None, offline=False)
    with tempfile.TemporaryDirectory() as folder:
        match options.what:
            case "text" | "reworded" | "scans":
                asyncio.run(recall(drawn_documents(options)))
            case "public":
                labelled = json.loads(Path(options.source).read_text()).items()
                asyncio.run(recall((Path(path).name, Path(path).read_bytes(), asked) for path, asked in labelled))
            case "scale":
                asyncio.run(scale(Path(folder)))
            case "answers":
                asyncio.run(answers(options))
            case "transcribe":
                transcribe(options, Path(folder))


if __name__ == "__main__":
    main()
