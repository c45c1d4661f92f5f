"""A small ONNX model in a process of its own: its download, its start, its requests and its end."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from vlmchat.errors import VlmchatError
from vlmchat.events import Events, Notice, Progress
from vlmchat.models import search_models
from vlmchat.provision.threads import reported


class ModelProcess:
    def __init__(self, title: str, module: str, wanted: search_models.Files, offline: bool) -> None:
        """`module` takes the files' paths as arguments, and answers each request on stdin with a line of JSON."""
        self._title, self._module, self._wanted, self._offline = title, module, wanted, offline
        self._files: list[Path] = []
        self._tried = False
        self._process: Process | None = None
        self._turn = asyncio.Lock()

    @property
    def available(self) -> bool:
        """Once it is prepared."""
        return bool(self._files)

    async def prepare(self) -> Events:
        """Download the model if need be. A failure is a notice, since every caller has another way."""
        if self._tried:
            return
        self._tried = True
        try:
            async with aclosing(reported(partial(search_models.pull, self._wanted, offline=self._offline))) as steps:
                async for step in steps:
                    if isinstance(step, Progress | Notice):
                        yield step
                    else:
                        self._files = step
        except VlmchatError as error:
            yield Notice(f"{self._title} is not at hand. {error.cause}")

    async def ask(self, request: bytes) -> Any:
        async with self._turn:
            if self._process is None:
                command = sys.executable, "-P", "-m", self._module, *map(str, self._files)
                self._process = await asyncio.create_subprocess_exec(
                    *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True, limit=1 << 24
                )
            process = self._process
            assert process.stdin and process.stdout and process.stderr
            with suppress(ConnectionError):
                process.stdin.write(request)
                await process.stdin.drain()
            if line := await process.stdout.readline():
                return json.loads(line)
            last_words = (await process.stderr.read()).decode(errors="replace").strip().rpartition("\n")[2]
        raise VlmchatError(
            f"{self._title} failed: {last_words or 'its process ended'}.",
            f"If its files are damaged, remove {search_models.folder_of(self._files[0])}, and they are fetched again.",
        )

    async def aclose(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.communicate()
