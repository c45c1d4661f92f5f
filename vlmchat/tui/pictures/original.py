"""Opening a picture in the desktop's own viewer."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from vlmchat import files
from vlmchat.errors import InputError
from vlmchat.pictures.formats import SUFFIXES, VIDEO_SUFFIXES
from vlmchat.request import Picture

paths: dict[str, Path] = {}
"""The file of each picture that was attached in this run, by the picture's hash."""


@cache
def _copies() -> "tempfile.TemporaryDirectory[str]":
    """Private, and removed when the app ends."""
    return tempfile.TemporaryDirectory(prefix="vlmchat-")


def show(picture: Picture, path: Path | None = None) -> None:
    """Its file, or a copy of the pixels where that is not at hand. It blocks."""
    from vlmchat.pictures.edit import to_png

    # Without a desktop, xdg-open would start a text browser in this very terminal.
    has_desktop = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    opener = shutil.which("open" if sys.platform == "darwin" else "xdg-open")
    if not (has_desktop and opener):
        raise InputError("There is no desktop here to open it on.", "The key z zooms in; in a chat, after Ctrl+G.")
    path = path or (Path(picture.origin.file.path) if picture.origin else paths.get(picture.sha256))
    # A desktop goes by the name, and would run what is named like a program.
    if not (path and path.suffix.lower() in SUFFIXES | VIDEO_SUFFIXES and path.is_file()):
        path = Path(_copies().name, f"{picture.sha256[:16]}.png")
        files.write_atomic(path, to_png(picture), private=True)
    quiet = subprocess.DEVNULL
    subprocess.Popen([opener, path.absolute()], stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
