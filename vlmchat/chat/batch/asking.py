"""Asking about many files at once: pictures are decoded ahead on several cores, and many questions are in flight."""

import asyncio
import json
import os
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from vlmchat.backends.remote.failures import ServerError
from vlmchat.chat import schema
from vlmchat.chat.batch import sources
from vlmchat.chat.batch.job import Job
from vlmchat.chat.batch.plan import Item, Plan
from vlmchat.chat.batch.row import CUT_OFF, EMPTY, LOOP, Row, short_hash
from vlmchat.chat.reply import Reply
from vlmchat.chat.service import ChatService
from vlmchat.errors import VlmchatError
from vlmchat.events import Notice, Ready
from vlmchat.pictures import load
from vlmchat.pictures.in_flight import pixel_budget
from vlmchat.request import Picture, Request, Turn
from vlmchat.worker.client import WorkerGoneError

REMOTE_IN_FLIGHT, CPU_IN_FLIGHT, GPU_IN_FLIGHT = 4, 16, 80
"""A GPU runs 64 sequences in a step, and the others wait in its worker to take the place of those that end."""
_MOST_DECODERS = 8
_MOST_CRASHES = 3
"""When this many rows in a row end the worker, the files are not to blame."""
_TICK_S = 0.25


@dataclass(frozen=True)
class Answered:
    item: Item
    row: Row
    asked: bool = True
    """False for a stored row whose file was only saved again."""


@dataclass(frozen=True)
class _Decoded:
    item: Item
    values: dict[str, Any]
    """The beginning of its row."""
    pictures: tuple[Picture, ...] = ()
    notices: tuple[str, ...] = ()

    @property
    def size_bytes(self) -> int:
        return sum(len(picture.rgb) for picture in self.pictures)

    @property
    def pixels(self) -> str:
        return pixel_hash(self.pictures) if self.pictures else ""


def pixel_hash(pictures: Sequence[Picture]) -> str:
    """A video or a long document counts by its file, since most of its pixels are never drawn."""
    hashes = (each.origin.file.fingerprint if each.origin and each.is_cover else each.sha256 for each in pictures)
    return short_hash("".join(hashes), 16)


def in_flight(job: Job, ready: Ready) -> int:
    if job.choice.is_remote:
        return job.in_flight or REMOTE_IN_FLIGHT
    return job.in_flight or (GPU_IN_FLIGHT if ready.device.startswith("cuda") else CPU_IN_FLIGHT)


class Asking:
    def __init__(self, service: ChatService, job: Job, plan: Plan, stamp: str) -> None:
        self._service = service
        self._job = job
        self._plan = plan
        self._stamp = stamp
        self._alone = asyncio.Lock()
        self._crashes = 0
        self._told: set[Notice] = set()
        self._untold: deque[Notice] = deque()

    async def answers(self, items: Sequence[Item], most: int) -> AsyncGenerator[Answered | Notice | None, None]:
        """Rows as they finish, with `most` in flight. `None` comes between them, several times a second."""
        waiting, budget, decoders = deque(items), pixel_budget(), min(os.cpu_count() or 1, _MOST_DECODERS)
        decoding: deque[asyncio.Task[_Decoded]] = deque()
        flying: dict[asyncio.Task[Answered], int] = {}
        try:
            while waiting or decoding or flying:
                while waiting and len(decoding) < decoders:
                    decoding.append(asyncio.create_task(asyncio.to_thread(self._decode, waiting.popleft())))
                if decoding and decoding[0].done():
                    size_bytes = decoding[0].result().size_bytes
                    if not flying or (len(flying) < most and sum(flying.values()) + size_bytes <= budget):
                        flying[asyncio.create_task(self._row(decoding.popleft().result()))] = size_bytes
                        continue
                awaited: list[asyncio.Task[Any]] = [*flying]
                if decoding and not decoding[0].done():
                    awaited.append(decoding[0])
                await asyncio.wait(awaited, timeout=_TICK_S, return_when=asyncio.FIRST_COMPLETED)
                while self._untold:
                    yield self._untold.popleft()
                # A failure that ends the run comes after the rows that finished with it.
                for task in sorted(filter(asyncio.Task.done, flying), key=lambda task: bool(task.exception())):
                    del flying[task]
                    yield task.result()
                yield None
        finally:
            unfinished: list[asyncio.Task[Any]] = [*decoding, *flying]
            for each in unfinished:
                each.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

    def _decode(self, item: Item) -> _Decoded:
        """The hash is taken first, so a file that changes meanwhile is done again by the next run."""
        source, page = item.source, item.page
        values: dict[str, Any] = {"file": source.file, "sha256": None, "pages": [page] if page else []}
        try:
            values["sha256"] = source.sha256 = source.sha256 or sources.digest(source.file)
            paged = page and (page > 1 or load.page_count(source.file) > 1)
            loaded = load.load(source.file, pages=str(page) if paged else self._job.pages, any_length=True)
        except VlmchatError as error:
            return _Decoded(item, values | {"error": str(error)})
        values["pages"] = values["pages"] or list(dict.fromkeys(loaded.pages))
        # That a page's row leaves out the other pages needs no saying.
        notices = tuple(text for text in loaded.notices if not (page and text in loaded.selection_notices))
        return _Decoded(item, values, loaded.pictures, notices)

    async def _row(self, decoded: _Decoded) -> Answered:
        item, values = decoded.item, decoded.values
        if decoded.pictures:
            if stored := self._plan.resaved(item, decoded.pixels):
                return Answered(item, stored, asked=False)
            request = schema.with_logprobs(self._job.request)
            request = replace(request, turns=(Turn.of("user", request.turns[0].text, decoded.pictures),))
            values = values | await self._answer_despite_crash(request, decoded.notices)
        return Answered(item, Row.sealed(values | {"job": self._stamp}, item.source.location, decoded.pixels))

    async def _answer_despite_crash(self, request: Request, notices: Sequence[str]) -> dict[str, Any]:
        """A worker's end fails every row in flight. Asked again one at a time, only the one to blame fails."""
        async with self._alone:
            pass  # New rows wait until that is over.
        try:
            values = await self._answer(request, notices)
        except WorkerGoneError:
            async with self._alone:
                try:
                    values = await self._answer(request, notices)
                except WorkerGoneError as error:
                    self._crashes += 1
                    if self._crashes >= _MOST_CRASHES:
                        raise
                    return {"error": str(error)}
        self._crashes = 0
        return values

    async def _answer(self, request: Request, notices: Sequence[str]) -> dict[str, Any]:
        """What comes before `Ready`, notice or failure, concerns the whole run and not this row."""
        reply = Reply(notices=list(notices))
        try:
            async with aclosing(self._service.answer(self._job.choice, request, background=True)) as events:
                async for event in events:
                    if reply.ready or not isinstance(event, Notice):
                        reply.add(event)
                    elif event not in self._told:
                        self._told.add(event)
                        self._untold.append(event)
        except VlmchatError as error:
            if isinstance(error, ServerError | WorkerGoneError) or not reply.ready:
                raise
            return {"error": str(error)}
        seen = {"pages": [*reply.seen.documents[0].pages]} if reply.seen and reply.seen.documents else {}
        return answer_values(reply, request) | seen


def answer_values(reply: Reply, request: Request) -> dict[str, Any]:
    """A finished answer as the cells of a row."""
    assert reply.done
    reason = reply.done.finish_reason
    values: dict[str, Any] = {"text": reply.text, "finish_reason": reason}
    if request.schema is not None:
        values |= {"data": json.loads(reply.text)} | schema.assess(request.schema, reply.text, reply.tokens)
    flaws = {CUT_OFF: reason == "length", LOOP: reason == "loop"}
    marks = [mark for mark, found in (flaws | {EMPTY: not reply.text.strip()}).items() if found]
    marks += values.get("marks", ())
    return values | {key: value for key, value in {"notices": reply.notices, "marks": marks}.items() if value}
