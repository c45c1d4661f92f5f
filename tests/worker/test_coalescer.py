"""Text is joined by frames. The tests end each frame themselves, so that no clock is involved."""

import asyncio

import pytest

from vlmchat.events import Notice, Progress, Text
from vlmchat.worker import coalescer
from vlmchat.worker.messages import End


@pytest.fixture
async def timers(monkeypatch):
    timers = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda delay_s, end: timers.append(end))
    return timers


async def send(box, *replies):
    for reply in replies:
        box.send(reply)
        await asyncio.sleep(0)


async def test_the_first_text_leaves_at_once_and_the_next_when_its_frame_ends(timers):
    delivered = []
    box = coalescer.Coalescer(delivered.append)
    await send(box, Text("a"), Text("b"), Text("c"))
    assert delivered == [Text("a")]
    timers.pop()()
    assert delivered == [Text("a"), Text("bc")]
    timers.pop()()
    assert not timers, "an empty frame is the last"
    await send(box, Text("d"))
    assert delivered[2:] == [Text("d")]


async def test_other_replies_never_wait_and_reasoning_stays_apart(timers):
    delivered = []
    replies = [Text("a", True), Text("b", True), Text("c"), Notice("!"), Text("d"), End()]
    await send(coalescer.Coalescer(delivered.append), *replies)
    assert delivered == replies


async def test_an_answer_that_nobody_watches_leaves_whole(timers):
    delivered, loading = [], Progress("load", "Loading")
    box = coalescer.Coalescer(delivered.append, watched=False)
    await send(box, loading, Progress("read", "Reading the picture"), Text("a"), Text("b"))
    assert delivered == [loading] and not timers
    await send(box, End())
    assert delivered == [loading, Text("ab"), End()]
