"""What the terminal can draw, asked in one round trip that overlaps the app's imports.

textual-image asks the same questions on import, but one by one: each waits out a timeout on a terminal that ignores
it, swallows a key typed meanwhile, and gives up on a slow SSH link. Here the last question is one that every terminal
answers, so its reply ends the wait.
"""

import os
import re
import select
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

ASK_KITTY = "\x1b_Gi=1,s=1,v=1,a=q,t=d,f=24;AAAA\x1b\\\r\x1b[K"
"""The line is cleared afterwards, for terminals that print what they do not know."""
ASK_VERSION = "\x1b[>q"
ASK_CELL_SIZE = "\x1b[16t"
ASK_ATTRIBUTES = "\x1b[c"
ATTRIBUTES = re.compile(r"\x1b\[\?([\d;]*)c")
CELL_SIZE = re.compile(r"\x1b\[6;([1-9]\d*);([1-9]\d*)t")
OLD_KITTY = re.compile(r"\x1bP>\|kitty\(0\.(1?\d|2[0-7])\.")
"""Before 0.28 it has no placeholders, and would draw each as an empty box."""
ANY_SEQUENCE = re.compile(r"\x1b([_P].*?\x1b\\|\[[0-?]*[ -/]*[@-~]|O.)")


Graphics = Literal["blocks", "kitty", "sixel"]


@dataclass(frozen=True)
class Terminal:
    graphics: Graphics = "blocks"
    cell_width: int = 10
    cell_height: int = 20
    """In pixels."""
    typed: str = ""
    """What the user typed before the app was up."""

    @classmethod
    def from_replies(cls, replies: str) -> "Terminal":
        attributes = ATTRIBUTES.search(replies)
        graphics: Graphics = "blocks"
        if attributes and "4" in attributes[1].split(";")[1:]:
            graphics = "sixel"  # First: Konsole and WezTerm claim Kitty's protocol too, but lack its placeholders.
        elif "\x1b_Gi=1;OK" in replies and not OLD_KITTY.search(replies):
            graphics = "kitty"
        typed = ""
        for character in ANY_SEQUENCE.sub("", replies):
            if character in "\x7f\b":
                typed = typed[:-1]
            elif character.isprintable():
                typed += character
        if cell := CELL_SIZE.search(replies):
            return cls(graphics, int(cell[2]), int(cell[1]), typed)
        return cls(graphics, typed=typed)


@contextmanager
def asking() -> Iterator[Callable[[], Terminal]]:
    """Send the questions, and give a function that collects the replies."""
    if sys.platform == "win32":
        yield Terminal
        return
    import fcntl
    import termios
    import tty

    keyboard = sys.stdin.fileno()
    multiplexed = os.environ.get("TERM", "").startswith(("screen", "tmux"))  # They take the question for a title.
    deadline = time.monotonic() + (2.0 if "SSH_CONNECTION" in os.environ else 1.0)

    def collect() -> Terminal:
        replies = b""
        while not ATTRIBUTES.search(replies.decode(errors="ignore")):
            ready = select.select([keyboard], [], [], max(0, deadline - time.monotonic()))[0]
            if not ready or not (more := os.read(keyboard, 4096)):
                break
            replies += more
        found = Terminal.from_replies(replies.decode(errors="ignore"))
        rows, columns, width, height = struct.unpack("4H", fcntl.ioctl(keyboard, termios.TIOCGWINSZ, bytes(8)))
        if 0 < columns <= width and 0 < rows <= height:
            return replace(found, cell_width=width // columns, cell_height=height // rows)
        return found

    mode = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard, termios.TCSANOW)
    try:
        sys.stdout.write(("" if multiplexed else ASK_KITTY + ASK_VERSION) + ASK_CELL_SIZE + ASK_ATTRIBUTES)
        sys.stdout.flush()
        yield collect
    finally:
        termios.tcsetattr(keyboard, termios.TCSANOW, mode)
