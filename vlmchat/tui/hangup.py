"""Leaving in good order when the terminal goes away or the process is told to end, so that the chat is saved."""

import asyncio
import os
import select
import signal
import sys
import threading
from collections.abc import Callable

GRACE_S = 10
"""Then SIGALRM ends the process: Textual waits for ever once a write to the terminal has failed."""


def watch(loop: asyncio.AbstractEventLoop, leave: Callable[[int], None]) -> None:
    """`leave` is called in the loop, with the exit code."""

    def end(number: int, _: object = None) -> None:
        signal.alarm(signal.alarm(0) or GRACE_S)
        loop.call_soon_threadsafe(leave, 128 + number)

    def wait_for_hangup() -> None:
        """SIGHUP does not come under nohup or setsid, and Textual would read the dead terminal at full speed."""
        poll = select.poll()
        poll.register(sys.stdin, select.POLLHUP)
        if any(happened & select.POLLHUP for _, happened in poll.poll()):
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
            end(signal.SIGHUP)

    signal.signal(signal.SIGHUP, end)
    signal.signal(signal.SIGTERM, end)
    threading.Thread(target=wait_for_hangup, name="hangup", daemon=True).start()
