"""Writing pages out as Markdown: several at a time, with a second try, and with a journal to go on from."""

import asyncio
import json
import os
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vlmchat import files
from vlmchat.documents import markdown
from vlmchat.documents.attached import numbers_of
from vlmchat.documents.extraction import Read
from vlmchat.documents.model import Model
from vlmchat.errors import InputError
from vlmchat.families.transcription import prompts, writes_doctags
from vlmchat.pictures import edit, load
from vlmchat.pictures.in_flight import pixel_budget
from vlmchat.request import Pages, Picture, Request, Turn

JOURNAL_VERSION = 1
PAGE_TOKENS = 4096
AT_ONCE, GPU_AT_ONCE = 8, 64
_BLANK_RANGE = 12
_FLAWS = {
    "length": "the model's text was cut off",
    "loop": "the model went in circles",
    "empty": "the model wrote nothing",
}


@dataclass(frozen=True)
class Written:
    mark: str
    """Such as `scan.pdf, page 3`."""
    text: str
    flaw: str = ""
    notices: tuple[str, ...] = ()

    @property
    def markdown(self) -> str:
        warning = markdown.tidied(f"> **This page is incomplete:** {self.flaw}.") * bool(self.flaw)
        return "\n\n".join(filter(None, (f"<!-- {self.mark.replace('-->', '-- >')} -->", warning, self.text))) + "\n"


class Journal:
    """The whole pages of an unfinished run, as JSON lines after one with the version. `None` keeps nothing."""

    def __init__(self, path: Path | None, job: str) -> None:
        """Only pages of the same `job`, which names the model and its settings, are used again."""
        self._path, self._job = path, job
        self._texts: dict[str, str] = {}
        with files.writing(path or Path()):
            lines = path.read_bytes().splitlines() if path and path.exists() else []
        if lines and lines[0] != self._head:
            raise InputError(f"{path} is not from this release of vlmchat.", "Remove it, or choose another --out.")
        self._begun = bool(lines)
        for line in lines[1:]:
            with suppress(ValueError, KeyError, TypeError):  # A kill may leave half a line.
                entry = json.loads(line)
                self._texts[entry["page"]] = entry["text"]

    _head = json.dumps({"vlmchat_transcription": JOURNAL_VERSION}).encode()

    def _key(self, document: Pages, number: int) -> str:
        return f"{document.file.fingerprint} {number} {self._job}"

    def get(self, document: Pages, number: int) -> str | None:
        return self._texts.get(self._key(document, number))

    def add(self, document: Pages, number: int, text: str) -> None:
        if self._path is None:
            return
        if not self._begun:
            files.write_atomic(self._path, self._head, private=True)
            self._begun = True
        with files.writing(self._path), self._path.open("a") as file:
            file.write("\n" + json.dumps({"page": self._key(document, number), "text": text}))
            file.flush()
            os.fsync(file.fileno())


async def transcribe(
    documents: Sequence[Pages], read: Read, journal: Journal, at_once: int = AT_ONCE
) -> AsyncGenerator[Written, None]:
    """Every page, in order. While a slow one is being read, those after it go on."""
    waiting = deque((document, number) for document in documents for number in numbers_of(document))
    pages: deque[asyncio.Future[Written]] = deque()
    reading: dict[asyncio.Future[Written], int] = {}
    """Each with the size of its pixels."""
    budget = pixel_budget()
    try:
        while waiting or pages:
            if any(page.done() and page.exception() for page in reading):
                waiting.clear()  # The failure is raised in its turn.
            reading = {page: size_bytes for page, size_bytes in reading.items() if not page.done()}
            if pages and pages[0].done():
                yield pages.popleft().result()
            elif waiting and len(reading) < at_once and sum(reading.values()) <= budget:
                page, reading[page] = await _begin(*waiting.popleft(), read, journal)
                pages.append(page)
            else:
                await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for page in pages:
            page.cancel()
        await asyncio.gather(*pages, return_exceptions=True)


async def _begin(document: Pages, number: int, read: Read, journal: Journal) -> tuple[asyncio.Future[Written], int]:
    """Load a page and start to read it. Gives the size of its pixels too."""
    mark, known = f"{document.file.name}, page {number}", asyncio.Future[Written]()
    if (text := journal.get(document, number)) is not None:
        known.set_result(Written(mark, text))
        return known, 0
    try:
        loaded = await asyncio.to_thread(load.load_page, document, number)
    except InputError as error:
        known.set_result(Written(mark, "", error.cause.rstrip(".")))
        return known, 0
    picture = loaded.pictures[0]

    async def written() -> Written:
        text, flaw = ("", "") if await asyncio.to_thread(_is_blank, picture) else await read(picture)
        if not flaw:
            journal.add(document, number, text)
        return Written(mark, text, flaw, loaded.notices)

    return asyncio.create_task(written()), len(picture.rgb)


def _is_blank(picture: Picture) -> bool:
    """A model would make something up."""
    used = [level for level, pixels in enumerate(edit.to_image(picture).convert("L").histogram()) if pixels]
    return used[-1] - used[0] < _BLANK_RANGE


async def read_with(model: Model, template: Request, picture: Picture) -> tuple[str, str]:
    """A `Read` by a language model. `template` has its settings. If both tries fail, the first counts."""
    looser = replace(template.sampling, temperature=0.3, repetition_penalty=1.05)
    convert = markdown.from_doctags if writes_doctags(model.family) else markdown.tidied
    failed = []
    for prompt, sampling in zip(prompts(model.family), (template.sampling, looser), strict=True):
        turn = Turn.of("user", prompt, [replace(picture, document=True)])
        said, done = await model.whole_answer(replace(template, turns=(turn,), sampling=sampling))
        text = convert(said)
        if text and done.finish_reason == "stop":
            return text, ""
        failed.append((text, _FLAWS[done.finish_reason if text else "empty"]))
    return next((each for each in failed if each[0]), failed[0])
