"""Where attachments come from. These functions run in threads, where their slow imports do not hold up the keys."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlmchat.errors import VlmchatError
from vlmchat.pictures import limits, paths
from vlmchat.request import Picture, Region
from vlmchat.tui.pictures import listing, original

Found = tuple[tuple[Picture, ...], tuple[str, ...]]
"""Pictures, and notices about them."""

_FLAG = re.compile(r"(?:^|\s+)--(pages|(?:from|to)(?=[ =]+\d))[ =]+(\S+)")
_origins: dict[str, tuple[Path, int]] = {}
"""The file and page of each picture that was reduced as it was loaded, by the picture's hash."""


def from_file(path: str | Path, flags: dict[str, str] | None = None) -> Found:
    from vlmchat.pictures import edit, load, selection

    flags = flags or {}
    stretch = selection.parse_stretch(flags.get("from"), flags.get("to"))
    loaded = load.load(path, pages=flags.get("pages"), any_length=True, stretch=stretch)
    for picture, page in zip(loaded.pictures, loaded.pages, strict=True):
        original.paths[picture.sha256] = Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises
        if edit.is_reduced(picture):
            _origins[picture.sha256] = Path(path), page
    return loaded.pictures, loaded.notices


def without_flags(typed: str) -> tuple[str, dict[str, str]]:
    """The other words, and the values of `--pages`, `--from` and `--to`."""
    flags = dict(_FLAG.findall(typed))
    return _FLAG.sub("", typed).strip() if flags else typed, flags


def from_argument(argument: str) -> Found:
    """`/image`'s: paths as typed or dragged, or a pattern, with flags if wanted."""
    typed, flags = without_flags(argument)
    named = [] if os.path.lexists(typed) else listing.matching(typed) or paths.dragged(typed)
    limits.check_message(len(named))
    files = [from_file(path, flags) for path in named] or [from_file(typed, flags)]
    return sum((pictures for pictures, _ in files), ()), sum((notices for _, notices in files), ())


def from_clipboard() -> Found:
    from vlmchat.pictures import clipboard

    loaded = clipboard.paste(any_length=True)
    return loaded.pictures, loaded.notices


def from_screenshot() -> Found:
    from vlmchat.pictures import screenshots

    screenshot = screenshots.newest()
    pictures, notices = from_file(screenshot.path)
    return pictures, (f"Attached {screenshot}.", *notices)


def from_region(picture: Picture, region: Region) -> Found:
    """From the file, where that has more detail and still holds the same picture."""
    from vlmchat.pictures import edit, load

    if not edit.is_reduced(picture):
        return (_named(edit.crop(picture, region)),), ()
    if origin := _origins.get(picture.sha256):
        path, page = origin
        with suppress(VlmchatError):
            if load.load(path, pages=str(page)).pictures[0].sha256 == picture.sha256:
                part = load.load(path, pages=str(page), crop=edit.original_region(picture, region)).pictures[0]
                return (_named(part),), ()
    notice = f"The original of {picture.name} is not at hand, so the region is cut from the reduced copy."
    return (_named(edit.crop(picture, region)),), (notice,)


def _named(part: Picture) -> Picture:
    return replace(part, name=f"region of {part.name.removeprefix('region of ')}")
