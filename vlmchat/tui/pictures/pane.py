"""The large picture beside the conversation, above a strip of the chat's other pictures, pages or frames."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from textual import on, work
from textual.containers import Horizontal, Vertical, VerticalGroup
from textual.content import Content
from textual.geometry import Size, clamp
from textual.message import Message
from textual.widgets import Static

from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Box, Seen
from vlmchat.request import Picture
from vlmchat.tui import text
from vlmchat.tui.backdrop import Growing
from vlmchat.tui.pictures import album
from vlmchat.tui.pictures.album import Sheet
from vlmchat.tui.pictures.preview import Preview

THUMB = 12, 4
"""Columns and rows."""


def has_room(size: Size) -> bool:
    """Whether there is room for the pane. Otherwise pictures stand in the conversation."""
    return size.width >= 104 and size.height >= 20


def legend(boxes: tuple[Box, ...]) -> Content:
    from vlmchat.pictures.edit import inks  # imports Pillow

    return text.dotted(*(text.line("■ ", ink) + text.line(label or "box") for label, ink in inks(boxes).items()))


class Thumb(VerticalGroup):
    @dataclass
    class Chosen(Message):
        index: int

    def __init__(self, index: int, sheet: Sheet) -> None:
        self.index, self.sheet, self.preview = index, sheet, Preview()
        caption = text.line("● " * sheet.cited, "$text-accent") + text.line(sheet.caption)
        super().__init__(self.preview, Static(caption))

    @on(Preview.Clicked)
    def _stay_in_the_pane(self, event: Preview.Clicked) -> None:
        event.stop()

    def on_click(self) -> None:
        self.post_message(self.Chosen(self.index))


class PicturePane(Vertical, Growing):
    """It keeps its place while it is hidden, and draws nothing then."""

    def __init__(self, *keys: tuple[str, str]) -> None:
        """`keys` are listed below the picture, each as (name, meaning)."""
        super().__init__()
        self.sheets: list[Sheet] = []
        self.index = 0
        self._shown: tuple[Sequence[Picture], tuple[Box, ...], Seen | None] = (), (), None
        self._keys = keys
        self._preview, self._note, self._strip = Preview(), Static(classes="note"), Horizontal(classes="strip")

    def show(
        self,
        pictures: Sequence[Picture],
        boxes: tuple[Box, ...] = (),
        seen: Seen | None = None,
        latest: Sequence[Picture] = (),
    ) -> None:
        """It turns to what is new: a picture with boxes, else the first cited page, else one of the `latest`."""
        if (pictures, boxes, seen) == self._shown:
            return
        before, current = set(self.sheets), self.sheets[self.index] if self.sheets else None
        boxed = {box.picture_sha256 for box in boxes} if boxes != self._shown[1] else set()
        self._shown, self.sheets = (pictures, boxes, seen), album.sheets(pictures, seen)
        recent = set(album.sheets(latest, seen))

        def interest(sheet: Sheet) -> tuple[bool, ...]:
            has_boxes = isinstance(sheet.source, Picture) and sheet.source.sha256 in boxed
            new = sheet not in before
            return has_boxes, new and sheet.cited, new and sheet in recent, new, sheet == current

        self.turn_to(max(range(len(self.sheets)), key=lambda index: interest(self.sheets[index]), default=0))

    def turn_to(self, index: int) -> None:
        self.index = index % max(1, len(self.sheets))
        self._draw()

    def turn_to_page(self, typed: str) -> None:
        """A document's page of that number, or else the picture in that place."""
        pages = [index for index, sheet in enumerate(self.sheets) if sheet.caption == f"page {typed}"]
        places = [index for index in range(len(self.sheets)) if str(index + 1) == typed]
        has_pages = any(sheet.caption.startswith("page ") for sheet in self.sheets)
        if not (found := pages if has_pages else places):
            raise InputError(f"This chat has no {'page' if has_pages else 'picture'} {typed}.")
        self.turn_to(min(found, key=lambda index: abs(index - self.index)))

    def turn_to_cited(self) -> None:
        cited = [index for index, sheet in enumerate(self.sheets) if sheet.cited]
        self.turn_to(next((index for index in cited if index > self.index), cited[0]))

    async def picture(self) -> Picture:
        return await asyncio.to_thread(self.sheets[self.index].picture)

    @on(Thumb.Chosen)
    def _chosen(self, event: Thumb.Chosen) -> None:
        self.turn_to(event.index)

    def on_resize(self) -> None:
        self._draw()

    @work(exclusive=True)
    async def _draw(self) -> None:
        if not (self.sheets and self.display and self.size):
            if self.children:
                self._preview.show(None)
            return
        if not self.children:  # Only now, since an empty chat has to open quickly.
            await self.mount(self._preview, self._note, self._strip)
        sheet, several = self.sheets[self.index], len(self.sheets) > 1
        place = text.line(f"{self.index + 1} of {len(self.sheets)}" * several, text.MUTED)
        cited = text.line("● read for the answer" * sheet.cited, "$text-accent")
        rest = text.dotted(place, cited)
        room = max(12, self.size.width - rest.cell_length - 8)
        self.border_title = text.dotted(text.tail(sheet.name, room).stylize("bold"), rest)
        keys = [*[("f7 f8", "turn")] * several, *self._keys]
        keys[several:several] = [("f9", "cited")] * any(each.cited for each in self.sheets)
        self.border_subtitle = text.dotted(*(text.key(*each) for each in keys))
        thumbs = await self._fill_strip()
        try:
            picture = await self.picture()
        except VlmchatError as error:
            self._preview.show(None)
            self._say(text.failure(error))
            return
        boxes = self._shown[1] if any(box.picture_sha256 == picture.sha256 for box in self._shown[1]) else ()
        self._say(legend(boxes) if boxes else Content(""))
        if (picture, boxes) != (self._preview.picture, self._preview.boxes):
            self._preview.show(picture, boxes)
        for thumb in thumbs:
            if thumb.preview.picture is None:
                with suppress(VlmchatError):  # Turning to it will say why.
                    thumb.preview.show(await asyncio.to_thread(thumb.sheet.picture))

    def _say(self, note: Content) -> None:
        self._note.update(note)
        self._note.display = bool(note)

    async def _fill_strip(self) -> list[Thumb]:
        """As many as fit. The strip moves only when the picture that is shown would leave it."""
        room = max(1, self.size.width // (THUMB[0] + 1))
        thumbs = list(self._strip.query(Thumb))
        first = thumbs[0].index if any(thumb.index == self.index for thumb in thumbs) else self.index - room // 2
        first = clamp(first, max(0, self.index - room + 1), max(0, len(self.sheets) - room))
        wanted = list(enumerate(self.sheets[first : first + room], first)) if len(self.sheets) > 1 else []
        self._strip.display = bool(wanted)
        if wanted != [(thumb.index, thumb.sheet) for thumb in thumbs]:
            thumbs = [Thumb(*each) for each in wanted]
            self._strip.remove_children()
            await self._strip.mount_all(thumbs)
        for thumb in thumbs:
            thumb.set_class(thumb.index == self.index, "current")
        return thumbs
