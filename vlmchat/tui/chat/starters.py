"""Pictures to begin an empty chat with: the samples, and the newest files in the working folder."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import ClassVar

from textual import on, work
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.message import Message
from textual.widgets import Static

from vlmchat import demo
from vlmchat.errors import VlmchatError
from vlmchat.pictures.formats import SUFFIXES, VIDEO_SUFFIXES
from vlmchat.request import Picture
from vlmchat.tui import styles, text
from vlmchat.tui.pictures.listing import MOST_ENTRIES
from vlmchat.tui.pictures.preview import Preview

TALL = 32
"""From this many rows on, an empty chat has a logo and more air."""
SAMPLES = [Path(demo.__file__).with_name("tour") / f"{name}.png" for name in ("receipt", "chart", "sign", "diagram")]


def recent_files() -> list[Path]:
    times = {}
    with suppress(OSError), os.scandir() as entries:
        for entry in islice(entries, MOST_ENTRIES):
            if not entry.name.startswith(".") and Path(entry.name).suffix.lower() in SUFFIXES | VIDEO_SUFFIXES:
                with suppress(OSError):
                    times[Path(entry.name)] = entry.stat().st_mtime
    return sorted(times, key=lambda path: (-times[path], path))[: len(SAMPLES)]


@cache
def _sample(path: Path) -> Picture:
    from vlmchat.pictures import load

    return load.load(path).pictures[0]


class Card(VerticalGroup, can_focus=True):
    DEFAULT_CSS = styles.beside(__file__)
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", show=False),
        Binding("left,up", "app.focus_previous", show=False),
        Binding("right,down", "app.focus_next", show=False),
    ]

    @dataclass
    class Chosen(Message):
        path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.preview = path, Preview()
        super().__init__(self.preview, Static(text.line(path.name)))

    @on(Preview.Clicked)
    def _no_viewer(self, event: Preview.Clicked) -> None:
        event.stop()

    def on_click(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        self.post_message(self.Chosen(self.path))


class Starters(VerticalGroup):
    """The user's own files are only named, since others may be looking at the screen."""

    _offered = False

    @work(exclusive=True)
    async def offer(self) -> None:
        recent = await asyncio.to_thread(recent_files)
        self.remove_children()
        for kind, title, paths in [("samples", "Try a sample", SAMPLES), ("recent", "Recent files here", recent)]:
            if paths:
                hint = text.key("tab", "or click") if kind == "samples" else ""
                heading = Static(text.dotted(text.line(title, "bold"), hint), classes="title")
                self.mount(heading, HorizontalGroup(*map(Card, paths), classes=kind))
        self._offered = True
        self.call_after_refresh(self.illustrate)

    @work(exclusive=True, group="pictures")
    async def illustrate(self) -> None:
        """Where there is room, the samples show their pictures."""
        width, height = self.app.size
        rows = min(height - (26 if height >= TALL else 18), (min(width, 200) - 12) // 9)
        self.set_class(rows >= 5, "illustrated")
        self.set_class(height >= TALL, "airy")
        if not (self._offered and self.size and rows >= 5):
            return
        for card in list(self.query(".samples Card").results(Card)):
            card.preview.styles.height = rows
            if card.preview.picture is None:
                with suppress(VlmchatError):  # Attaching it will say why.
                    card.preview.show(await asyncio.to_thread(_sample, card.path))

    def on_resize(self) -> None:
        self.illustrate()
