"""A request's replies, on their way from the model's thread to the socket's."""

import asyncio
import threading
from collections.abc import Callable

from vlmchat.events import Text

FRAME_S = 1 / 30


class Outbox:
    """Joins the text that comes within one frame of the text before. Everything else leaves at once, in order.

    A CPU decodes on all its cores in step, so whatever wakes for a token holds all of them up: the socket's thread,
    the host, and its terminal. A timer ends each frame, so text does not wait for a token that is late.
    """

    def __init__(self, deliver: Callable[[object], None]) -> None:
        """Make it on the socket's thread, where `deliver` is called."""
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._held: list[object] = []
        self._in_frame = False

    def send(self, reply: object) -> None:
        """From any thread."""
        with self._lock:
            last = self._held[-1] if self._held else None
            if isinstance(reply, Text) and isinstance(last, Text) and last.reasoning == reply.reasoning:
                self._held[-1] = Text(last.text + reply.text, reply.reasoning)
            else:
                self._held.append(reply)
            if not isinstance(reply, Text):
                self._loop.call_soon_threadsafe(self._flush)
            elif not self._in_frame:
                self._in_frame = True
                self._loop.call_soon_threadsafe(self._next_frame)

    def _next_frame(self) -> None:
        with self._lock:
            self._in_frame = bool(self._held)
            if self._in_frame:
                self._loop.call_later(FRAME_S, self._next_frame)
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            replies, self._held = self._held, []
        for reply in replies:
            self._deliver(reply)
