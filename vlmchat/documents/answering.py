"""Answering a request whose pictures stand for documents or videos: settles what the model sees, and says so."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from itertools import zip_longest

from vlmchat.documents import clips, question
from vlmchat.documents.attached import Document, documents_in
from vlmchat.documents.in_parts import InParts, Page
from vlmchat.documents.index import open_index
from vlmchat.documents.model import Model
from vlmchat.documents.related import RelatedWords
from vlmchat.documents.scans import Ocr, Reader
from vlmchat.documents.search import Search, query_for
from vlmchat.errors import InputError
from vlmchat.events import Done, Events, Notice, Progress, Seen, SeenDocument, SeenVideo
from vlmchat.pictures import limits, origins
from vlmchat.pictures.selection import format_pages
from vlmchat.request import Clip, Pages, Part, Picture, Request, Turn
from vlmchat.text import counted

_MOST_CHOSEN = 4
_MOST_IN_A_PART = 8
_PARTS_OF_ROOM = 6
"""A model notes more of each page when a part is far from filling its context."""


def _is_video(part: Part | None) -> bool:
    return isinstance(part, Picture) and isinstance(part.origin, Clip)


class Answering:
    def __init__(self, request: Request, model: Model, *, keep: bool, offline: bool) -> None:
        """With `keep`, the text of long documents is stored for later questions."""
        self._request, self._model, self._keep, self._offline = request, model, keep, offline
        self._long: list[Document] = []
        """Those that do not fit. Their pictures are taken out of the request, and pages join its last turn."""
        self._chosen: list[Page] = []
        self._at = max(index for index, turn in enumerate(request.turns) if turn.role == "user")
        self._questions = [turn.text for turn in request.turns if turn.role == "user"]

    async def events(self) -> Events:
        if any(map(_is_video, self._request.turns[self._at].parts)):
            yield Progress("read", "Choosing frames")
        for text in await asyncio.to_thread(self._expand):
            yield Notice(text)
        async with aclosing(self._about_long() if self._long else self._ask(self._request)) as events:
            async for event in events:
                yield event

    def _expand(self) -> list[str]:
        """Put frames in place of videos, and take out the documents that do not fit. Returns notices."""
        notices: list[str] = []
        turns, long, request = [], [], self._request
        for index, turn in enumerate(request.turns):
            fits, videos = self._fits(index), sum(map(_is_video, turn.parts))
            parts: list[Part] = []
            for before, part in zip((None, *turn.parts), turn.parts, strict=False):
                if isinstance(part, str) and _is_video(before) and parts and isinstance(parts[-1], str):
                    parts[-1] += part  # after a video's closing words, with no line break of the template's
                elif not isinstance(part, Picture) or not part.origin or (fits and isinstance(part.origin, Pages)):
                    parts.append(part)
                elif gone := self._gone(part.origin, index):
                    notices.append(gone)
                elif isinstance(part.origin, Pages):
                    long.append(part)
                else:
                    sampled = clips.sample(part, self._model, request.detail, 1 / videos)
                    parts += sampled.parts
                    notices += [sampled.notice] * (index == self._at)
            turns.append(Turn(turn.role, tuple(parts) or ("",)))
        self._long, self._request = documents_in(Turn("user", tuple(long))), replace(request, turns=tuple(turns))
        pictures = [picture for turn in turns for picture in turn.pictures]
        framed = [*map(_is_video, pictures)]
        if any(framed) and request.detail == "high":  # Frames already have their size, which `high` would enlarge.
            self._request = replace(self._request, detail="auto")
            if long or not all(framed):
                notices.append("Beside a video, pictures are seen at --detail auto.")
        return [*dict.fromkeys(notices)]

    def _fits(self, index: int) -> bool:
        """Whether a turn's pages can stay as they are, with all that has been said since."""
        request, model = self._request, self._model
        pictures = [each for each in request.turns[index].pictures if not isinstance(each.origin, Clip)]
        if any(each.is_cover for each in pictures):
            return False
        tokens = sum(model.known_tokens(picture, request.detail) or 0 for picture in pictures)
        room = model.room(request, *(turn.text for turn in request.turns[index:]))
        return len(pictures) < 2 or (tokens <= room and not model.sees_one_picture)

    def _gone(self, origin: Pages | Clip, index: int) -> str:
        """A file that cannot be opened again is an error, unless the chat has moved on to other pictures."""
        try:
            origins.reopen(origin.file).close()
        except InputError as error:
            if not any(turn.pictures for turn in self._request.turns[index + 1 :]):
                raise
            return f"{error.cause} The model no longer sees what was attached then."
        return ""

    async def _about_long(self) -> Events:
        asked, capacity = self._questions[-1], self._capacity()
        named = [
            replace(document, numbers=numbers)
            for document in self._long
            if (numbers := [n for n in question.named_pages(asked, document.pages.count) if n in document.numbers])
        ]
        scope = question.scope(asked, self._request.schema)
        if named:
            self._long = named
        pages = [(document, number) for document in self._long for number in document.numbers]
        if (named or scope != "lookup") and len(pages) <= capacity:
            self._chosen = pages
        elif not named and scope == "lookup":
            async with aclosing(self._search(min(capacity, _MOST_CHOSEN))) as events:
                async for event in events:
                    yield event
        listing = scope == "listing" or self._model.sees_one_picture
        async with aclosing(self._of_chosen() if self._chosen else self._of_all(listing)) as events:
            async for event in events:
                yield event

    def _room(self) -> int:
        turn = self._request.turns[self._at]
        others = sum(self._model.tokens(picture, self._request.detail) for picture in turn.pictures)
        return self._model.room(self._request, turn.text) - others

    def _capacity(self) -> int:
        """How many pages the question has room for."""
        each = max(self._model.tokens(document.sample, self._request.detail) for document in self._long)
        return 1 if self._model.sees_one_picture else min(max(self._room() // each, 1), limits.MAX_PICTURES)

    async def _search(self, most: int) -> Events:
        """Leaves nothing chosen when all pages have to be gone through."""
        query = query_for(self._questions)
        if not any(terms for _, terms in query):  # such as "What is this?"
            self._chosen = [(document, document.numbers[0]) for document in self._long[:most]]
            return
        async with AsyncExitStack() as stack:
            reader, searches = Reader(self._model, await stack.enter_async_context(aclosing(Ocr(self._offline)))), []
            for document in self._long:
                index = stack.enter_context(open_index(document.pages.file.fingerprint, self._keep))
                searches.append(Search(document, index, reader))
                async for event in await stack.enter_async_context(aclosing(searches[-1].prepare())):
                    yield event
            related = RelatedWords([search.index for search in searches], self._questions[-1], self._offline)
            async for event in await stack.enter_async_context(aclosing(related.find())):
                yield event
            query += related.query
            for search in searches:
                async for event in await stack.enter_async_context(aclosing(search.find(query, most))):
                    yield event
        by_rank = zip_longest(*([(search.document, number) for number in search.found] for search in searches))
        self._chosen = [page for pages in by_rank for page in pages if page][:most]
        if not self._chosen and (len(self._questions) > 1 or self._request.turns[self._at].pictures):
            self._chosen = [(self._long[-1], self._long[-1].numbers[0])]  # It may not be about the document at all.

    def _showing(self, pages: Sequence[Page]) -> tuple[Request, list[str]]:
        parts: list[Part] = []
        notices: list[str] = []
        for document, number in pages:
            picture, about = document.page(number)
            which = next(index for index, each in enumerate(self._long, 1) if each is document)
            lead = f"Document {which}, page" if len(self._long) > 1 else "Page"
            label = f"{lead} {number} of {document.pages.count}:"
            parts += [picture] if self._model.sees_one_picture else [label, picture]
            notices += about
        turns = [*self._request.turns]
        turns[self._at] = Turn("user", (*parts, *turns[self._at].parts))
        return replace(self._request, turns=tuple(turns)), notices

    async def _of_chosen(self) -> Events:
        request, notices = await asyncio.to_thread(self._showing, self._chosen)
        for document in self._long:
            numbers = sorted(number for each, number in self._chosen if each is document)
            which = f"only page{'s' * (len(numbers) > 1)} {format_pages(numbers)}" if numbers else "none"
            notices.append(
                f"For this question the model sees {which} of the {document.pages.count:,} in {document.name}."
            )
        for text in dict.fromkeys(notices):
            yield Notice(text)
        async with aclosing(self._ask(request)) as events:
            async for event in events:
                yield event

    async def _of_all(self, listing: bool) -> Events:
        at_once = min(max(self._capacity() // _PARTS_OF_ROOM, 1), _MOST_IN_A_PART)
        for document in self._long:
            yield Notice(
                f"The model goes through {counted(len(document.numbers), 'page')} of {document.name},"
                f" {at_once} at a time, and the results are put together."
            )
        seen = tuple(SeenDocument(each.name, each.pages.count, tuple(each.numbers), "in_parts") for each in self._long)
        told: set[Notice] = set()
        request = self._request
        parts = InParts(request, self._at, self._long, self._model, self._showing)
        in_free_words = not (request.schema or request.tool_choice == "required" or request.continues)
        async with aclosing(parts.events(at_once, listing and in_free_words)) as events:
            async for event in events:
                if isinstance(event, Done):
                    yield Seen(seen, (), ())
                if event not in told:
                    yield event
                told |= {event} if isinstance(event, Notice) else set()

    async def _ask(self, request: Request) -> Events:
        async with aclosing(self._model.ask(request)) as events:
            async for event in events:
                if isinstance(event, Done):
                    pictures = [picture for turn in request.turns for picture in turn.pictures]
                    yield self._seen(pictures[-len(event.pictures) :])  # A full context leaves out the oldest.
                yield event

    def _seen(self, pictures: list[Picture]) -> Seen:
        chosen = {document.pages.file for document in self._long}
        documents = [
            SeenDocument(
                each.name,
                each.pages.count,
                tuple(sorted(each.numbers)),
                "chosen" if each.pages.file in chosen else "together",
            )
            for each in documents_in(Turn("user", tuple(pictures)))
        ]
        frames = [picture.origin for picture in pictures if isinstance(picture.origin, Clip)]
        times = [(frame.file, round(time_s, 3)) for frame in frames for time_s in sorted({frame.start_s, frame.end_s})]
        videos = [
            SeenVideo(file.name, tuple(time_s for each, time_s in times if each == file))
            for file in dict.fromkeys(frame.file for frame in frames)
        ]
        return Seen(tuple(documents), tuple(videos), tuple(pictures))
