"""Finding the pages of one document that suit a question."""

import asyncio
from collections import Counter
from contextlib import aclosing

from vlmchat.documents import question
from vlmchat.documents.attached import Document
from vlmchat.documents.index import Index, State
from vlmchat.documents.scans import Reader
from vlmchat.errors import InputError
from vlmchat.events import Events, Notice, Progress
from vlmchat.pictures import load
from vlmchat.pictures.selection import format_pages
from vlmchat.pictures.source import PageText
from vlmchat.text import counted, human_duration

Query = list[tuple[float, list[str]]]
"""Groups of terms, each with its weight."""

_PAGES_AT_ONCE = 200
"""PDFium keeps what it has parsed until the file is closed."""
_LEAST_SHARE = 0.45
"""Of the best page's score. A page with less only distracts."""
_WORTH_AN_ESTIMATE_S = 5


class Search:
    def __init__(self, document: Document, index: Index, reader: Reader) -> None:
        self.document, self.index, self._reader = document, index, reader
        self.found: list[int] = []
        """After `find`: page numbers, the best first."""
        self._states = index.states()
        self._trusted: set[int] = set()
        """Scans whose hidden text layer cannot be checked, for want of the OCR model."""

    async def prepare(self) -> Events:
        """Index every page that is not yet."""
        new = [number for number in self.document.numbers if number not in self._states]
        for start in range(0, len(new), _PAGES_AT_ONCE):
            yield Progress("read", f"Indexing {self.document.name}", start, len(new))
            await asyncio.to_thread(self._index_layers, new[start : start + _PAGES_AT_ONCE])
        if unread := [number for number in self.document.numbers if self._states[number] == "unread"]:
            async with aclosing(self._read_scans(unread)) as events:
                async for event in events:
                    yield event

    def _index_layers(self, numbers: list[int]) -> None:
        layers = self._layers(numbers, visible_only=False)
        pairs = zip(numbers, layers, strict=True)
        self._put([(number, "unread" if layer.scanned else "layer", layer.text) for number, layer in pairs])

    def _layers(self, numbers: list[int], visible_only: bool) -> list[PageText]:
        with load.open_document(self.document.pages.file) as source:
            return [source.text(number - 1, visible_only) for number in numbers]

    def _put(self, pages: list[tuple[int, State, str]]) -> None:
        self.index.put(pages)
        self._states |= {number: state for number, state, _ in pages}

    async def _read_scans(self, numbers: list[int]) -> Events:
        async with aclosing(self._reader.ocr.prepare()) as events:
            async for event in events:
                yield event
        name, failed = self.document.name, []
        typed = sum(self._states[number] == "layer" for number in self.document.numbers)
        if not self._reader.ocr.available and 3 * len(numbers) < typed:  # Figures, mostly.
            yield Notice(f"Pictures are not searched, on these pages of {name}: {format_pages(numbers)}.")
            return
        if (seconds := len(numbers) * self._reader.page_s) >= _WORTH_AN_ESTIMATE_S:
            after = "What is read is kept, even after Ctrl-C." if self.index.path else "It is not kept on disk."
            yield Notice(
                f"{name} has {counted(len(numbers), 'scanned page')} to read first, which takes about"
                f" {human_duration(seconds)}. {after}"
            )
        for done, number in enumerate(numbers):
            yield Progress("read", f"Reading {name}", done, len(numbers))
            try:
                await self._read(number)
            except InputError as error:
                failed.append((number, error.cause))
        if failed:
            pages = format_pages([number for number, _ in failed])
            yield Notice(f"Some of {name} could not be read, and is not searched: page {pages}. {failed[0][1]}")

    async def _read(self, number: int) -> None:
        picture, _ = await asyncio.to_thread(self.document.page, number)
        text = await self._reader.read(picture)
        (typed,) = await asyncio.to_thread(self._layers, [number], True)
        self._put([(number, "seen", f"{text}\n{typed.text}")])

    async def find(self, query: Query, most: int) -> Events:
        """A page that ranks high is indexed again by what it really shows, until all the best have been."""
        while True:
            self.found = await asyncio.to_thread(self._ranked, query, most)
            unchecked = [each for each in self.found if self._states[each] == "layer" and each not in self._trusted]
            if not unchecked:
                return
            yield Progress("read", f"Searching {self.document.name}")
            for number, shown in zip(unchecked, await asyncio.to_thread(self._layers, unchecked, True), strict=True):
                if not shown.scanned:
                    self._put([(number, "seen", shown.text)])
                    continue
                async with aclosing(self._reader.ocr.prepare()) as events:
                    async for event in events:
                        yield event
                if self._reader.ocr.available:
                    await self._read(number)
                else:
                    self._trusted.add(number)

    def _ranked(self, query: Query, most: int) -> list[int]:
        attached, scores = set(self.document.numbers), Counter[int]()
        for weight, terms in query:
            scores.update(
                {page: weight * score for page, score in self.index.scores(terms).items() if page in attached}
            )
        best = scores.most_common(most)
        return [page for page, score in best if score >= _LEAST_SHARE * best[0][1]]


def query_for(questions: list[str]) -> Query:
    """A follow-up such as "And for guests?" leans on the questions before it."""
    return [(0.3**age, question.terms(text)) for age, text in enumerate(reversed(questions[-3:]))]
