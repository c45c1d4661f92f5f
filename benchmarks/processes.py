"""Whole processes, timed, in a home of their own."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

VLMCHAT = [sys.executable, "-m", "vlmchat"]


@dataclass(frozen=True)
class Finished:
    stdout: str
    seconds: float
    peak_bytes: int
    """The most resident memory that the process and all it started held together, sampled five times a second."""


@contextmanager
def fresh_home(keep_alive_s: int = 0) -> Iterator[Path]:
    """An empty `VLMCHAT_HOME` for this process and its children. Its workers are stopped at the end."""
    before = os.environ.copy()
    with tempfile.TemporaryDirectory(prefix="vlmchat-bench-") as folder:
        for name in [name for name in os.environ if name.startswith("VLMCHAT_")]:
            del os.environ[name]
        os.environ.update(VLMCHAT_HOME=folder, VLMCHAT_KEEP_ALIVE=str(keep_alive_s))
        try:
            yield Path(folder)
        finally:
            subprocess.run([*VLMCHAT, "stop"], capture_output=True)
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def serving(client: httpx.Client, *command: object) -> Iterator[None]:
    """Start a server, wait until `client` finds it healthy, and kill it at the end."""
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def run(*command: object) -> Finished:
    """Run a command that has to succeed."""
    started, peak_bytes, ended = time.perf_counter(), 0, threading.Event()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def watch() -> None:
        nonlocal peak_bytes
        while not ended.wait(0.2):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))

    threading.Thread(target=watch, daemon=True).start()
    stdout, stderr = process.communicate()
    seconds = time.perf_counter() - started
    ended.set()
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{stderr[-2000:]}")
    return Finished(stdout, seconds, peak_bytes)
