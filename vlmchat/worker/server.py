"""The answering worker's socket: clients come and go here, and it decides when the worker leaves."""

import asyncio
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vlmchat.errors import VlmchatError
from vlmchat.worker import protocol
from vlmchat.worker.coalescer import Coalescer
from vlmchat.worker.messages import Cancel, Describe, End, Failure, Hello, Status, Stop, Work
from vlmchat.worker.pixel_dedup import PixelDedup
from vlmchat.worker.tasks import Task, TaskQueue

if TYPE_CHECKING:
    from vlmchat.worker.model_thread import ModelThread

_log = logging.getLogger(__name__)
_CLOSING_S = 0.5
"""How long a runner that is in the middle of a step gets to close in good order."""
_Key = tuple[asyncio.StreamWriter, int]
"""A connection, and the id of one of its requests."""


class _Server:
    def __init__(self) -> None:
        self.queue = TaskQueue()
        self._model: ModelThread | None = None
        self.leaving = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._connections = 0
        self._holders: set[asyncio.StreamWriter] = set()
        """The connections that have asked for work, as `ps` does not."""
        self._tasks: dict[_Key, Task] = {}
        self._keep_alive_s = 0.0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._retiring = False

    def run_model(self, log: str) -> None:
        """The model's thread. It does the slow imports, so that clients are greeted meanwhile."""
        try:
            from vlmchat.worker.model_thread import ModelThread

            self._model = ModelThread(self.queue, log)
            self._model.run()
        except BaseException:  # Such as a panic in a library's native code. Without this thread, clients would hang.
            _log.exception("The model's thread has failed.")
            os._exit(1)

    @property
    def has_model(self) -> bool:
        return self._status().target is not None

    def _status(self) -> Status:
        choice, target = (self._model.choice, self._model.target) if self._model else (None, None)
        left_s = None if self._holders else max(self._deadline - time.monotonic(), 0)
        return Status(choice, target, len(self._tasks), left_s)

    async def talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        pixel_dedup = PixelDedup()
        try:
            protocol.write(writer, 0, Hello(protocol.EDITION, os.getpid()))
            while frame := await protocol.read(reader):
                request_id, message = frame
                self._handle(
                    (writer, request_id), pixel_dedup.put_back(message) if isinstance(message, Work) else message
                )
                del frame, message  # An idle client must pin no more pixels than `pixel_dedup` keeps.
        finally:
            writer.transport.abort()
            self._connections -= 1
            for key in [key for key in self._tasks if key[0] is writer]:
                self.queue.cancel(self._tasks.pop(key))
            if writer in self._holders:
                self._holders.remove(writer)
                self._deadline = time.monotonic() + self._keep_alive_s
            self._consider_leaving()

    def _handle(self, key: _Key, message: object) -> None:
        match message:
            case Work():
                self._holders.add(key[0])
                self._keep_alive_s = message.keep_alive_s
                coalescer = Coalescer(partial(self._reply, key), watched=not message.background)
                self._tasks[key] = Task(message, coalescer.send)
                self.queue.add(self._tasks[key])
            case Cancel() if key in self._tasks:
                self.queue.cancel(self._tasks.pop(key))
                self._consider_leaving()
            case Describe():
                protocol.write(*key, self._status())
                protocol.write(*key, End())
            case Stop(now):
                self._retiring = True
                stopped = VlmchatError("The worker was stopped by `vlmchat stop`.", "Ask again to start a new one.")
                for held in list(self._tasks) if now else []:
                    self._reply(held, Failure.of(stopped))
                self._consider_leaving()

    def _reply(self, key: _Key, reply: object) -> None:
        if key in self._tasks:
            protocol.write(*key, reply)
            if isinstance(reply, End | Failure):
                del self._tasks[key]
                self._consider_leaving()

    def _consider_leaving(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (self._retiring or (self._model and self._model.spoiled)) and not self._tasks:
            self.leaving.set()
        elif not self._connections:
            left_s = self._deadline - time.monotonic()
            if left_s > 0 and (self.has_model or len(self.queue)):
                self._timer = self._loop.call_later(left_s, self._consider_leaving)
            else:
                self.leaving.set()


async def serve(channel: socket.socket, log: str) -> None:
    _log.info("Worker %d has started.", os.getpid())
    path = Path(channel.getsockname())
    server = _Server()
    own = None
    with suppress(OSError):
        own = path.stat().st_ino
    model_thread = threading.Thread(target=server.run_model, args=[log], name="model", daemon=True)
    model_thread.start()
    await asyncio.start_server(server.talk, sock=channel, limit=protocol.READ_AHEAD_BYTES, backlog=128)
    await server.leaving.wait()
    server.queue.close()
    if server.has_model:
        model_thread.join(_CLOSING_S)  # Blocking on purpose: nobody more is greeted.
    _log.info("Worker %d is leaving.", os.getpid())
    with suppress(OSError):
        if path.stat().st_ino == own:
            path.unlink()
