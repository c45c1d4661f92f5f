"""The coalescer of a request's events, on their way from the model's thread to the socket's."""

import asyncio
import threading
from collections.abc import Callable

from vlmchat.events import Logprobs, Progress, Text

FRAME_S = 1 / 30


class Coalescer:
    """Joins the text that comes within one frame of the text before. Everything else leaves at once, in order.

    A CPU decodes on all its cores in step, so whatever wakes for a token holds all of them up: the socket's thread,
    the host, and its terminal. A timer ends each frame, so text does not wait for a token that is late.
    """

    def __init__(self, deliver: Callable[[object], None], *, watched: bool = True) -> None:
        """Make it on the socket's thread, where `deliver` is called.

        An answer that is not `watched` has no frames, so its text leaves with the next other event. It sends no
        progress of reading either. With 64 answers under way, both would take the interpreter from the model's thread.
        """
        self._deliver = deliver
        self._watched = watched
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._held: list[object] = []
        self._in_frame = False

    def send(self, reply: object) -> None:
        """From any thread."""
        with self._lock:
            if isinstance(reply, Text | Logprobs):
                self._join(reply)
                if self._watched and not self._in_frame:
                    self._in_frame = True
                    self._loop.call_soon_threadsafe(self._next_frame)
            elif self._watched or not (isinstance(reply, Progress) and reply.stage == "read"):
                self._held.append(reply)
                self._loop.call_soon_threadsafe(self._flush)

    def _join(self, reply: Text | Logprobs) -> None:
        """Text and its log probabilities come in turns, and each is joined to the last of its own kind."""
        for index in reversed(range(len(self._held))):
            match self._held[index], reply:
                case Text() as last, Text() if last.reasoning == reply.reasoning:
                    self._held[index] = Text(last.text + reply.text, reply.reasoning)
                    return
                case Logprobs() as last, Logprobs():
                    self._held[index] = Logprobs(last.tokens + reply.tokens)
                    return
                case (Text(), Logprobs()) | (Logprobs(), Text()):
                    continue
            break
        self._held.append(reply)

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
