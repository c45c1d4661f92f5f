"""The installed command in a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

PATIENCE_S = 60
ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|[_P].*?\x1b\\|\].*?\x07)", re.DOTALL)
PLAIN = {b"\x1b[c": b"\x1b[?62;22c"}
"""What a terminal without graphics replies to."""


class Terminal:
    def __init__(self, *arguments, env=None, size=(100, 30), replies=PLAIN, typed=""):
        self.output = b""
        self._replies = dict(replies)
        self._pty, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        inherited = {name: value for name, value in (env or os.environ).items() if name not in ("COLUMNS", "LINES")}
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [Path(sys.executable).with_name("vlmchat"), *arguments],
            env=inherited | {"TERM": "xterm-256color", "COLORTERM": "truecolor"},
            stdin=child,
            stdout=child,
            stderr=child,
            start_new_session=True,
        )
        os.close(child)
        self._seen = 0
        self.send(typed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.vanish()

    def vanish(self):
        """As when a connection drops. The command has no controlling terminal, so it gets no SIGHUP."""
        if self._pty is not None:
            os.close(self._pty)
            self._pty = None

    def send(self, keys):
        """From here on, `wait_for` looks only at new output. Gives the time."""
        self._seen = len(self.output)
        os.write(self._pty, keys.encode())
        return time.perf_counter()

    def paste(self, text):
        return self.send(f"\x1b[200~{text}\x1b[201~")

    @property
    def text(self):
        """What was drawn since the last keys, without escape sequences."""
        return ESCAPES.sub("", self.output[self._seen :].decode(errors="replace"))

    def _read(self, timeout_s):
        """False once the command has closed the terminal."""
        if select.select([self._pty], [], [], max(timeout_s, 0))[0]:
            try:
                more = os.read(self._pty, 1 << 16)
            except OSError:
                return False
            self.output += more
            for question in [question for question in self._replies if question in self.output]:
                os.write(self._pty, self._replies.pop(question))
            return bool(more)
        return True

    def wait_until(self, condition, timeout_s=PATIENCE_S):
        """The time at which it came true."""
        deadline = time.perf_counter() + timeout_s
        while not condition():
            assert time.perf_counter() < deadline and self._read(0.1), f"waited in vain: {self.text[-3000:]}"
        return time.perf_counter()

    def wait_for(self, pattern, timeout_s=PATIENCE_S):
        return self.wait_until(lambda: re.search(pattern, self.text), timeout_s)

    def idle(self, seconds):
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline and self._read(deadline - time.perf_counter()):
            pass

    def quit(self):
        """Gives the exit code."""
        self.send("\x11")
        self.idle(60)
        return self.process.wait(30)
