"""A picture, as large as the widget allows."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from textual import work
from textual.message import Message

from vlmchat.events import Box
from vlmchat.request import Picture, Region
from vlmchat.tui.backdrop import Backdrop
from vlmchat.tui.pictures import graphics

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_CELLS = 290
"""Kitty's placeholders can number no more rows or columns."""


class Preview(Backdrop):
    """With `within` (columns, rows), it takes the picture's shape at that size. Otherwise CSS gives its size."""

    DEFAULT_CSS = "Preview { align: center middle; }"
    ALLOW_SELECT = False

    @dataclass
    class Clicked(Message):
        picture: Picture

    def __init__(
        self, picture: Picture | None = None, boxes: tuple[Box, ...] = (), *, within: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.picture = picture
        self.boxes = boxes
        self._window: Region | None = None
        self._limit: tuple[int, int] | None = None
        self._scaled: Image | None = None
        self._cells = graphics.cells_for(picture.width, picture.height, *within) if picture and within else None
        if self._cells:
            self.styles.width, self.styles.height = self._cells

    def show(self, picture: Picture | None, boxes: tuple[Box, ...] = ()) -> None:
        self.picture, self.boxes, self._limit, self._scaled = picture, boxes, None, None
        self._window = None
        self.redraw()

    def zoom(self, window: Region | None) -> None:
        """Show only this region, or with `None` all."""
        if window != self._window:
            self._window, self._scaled = window, None
        self.redraw()

    def limit_detail(self, width: int, height: int) -> None:
        """Show no more detail than a copy of this size has."""
        if self._scaled is None or width < self._scaled.width:
            self._limit, self._scaled = (width, height), None
            self.redraw()

    def on_mount(self) -> None:
        if self._cells:  # A widget that is laid out beyond the edge of a scrolling one may never be told its size.
            self.redraw()

    def on_resize(self) -> None:
        if not self._cells:
            self.redraw()

    def on_click(self) -> None:
        if self.picture:
            self.post_message(self.Clicked(self.picture))

    def decorate(self, image: "Image") -> "Image":
        """For subclasses: draw over the scaled picture, on a copy."""
        return image

    @work(exclusive=True)
    async def redraw(self) -> None:
        picture = self.picture
        if picture is None or not (self._cells or self.size):
            await self.remove_children()
            return
        room = (min(side, LARGEST_CELLS) for side in self.size)
        window = self._window or (0, 0, picture.width, picture.height)
        cells = self._cells or graphics.cells_for(*window[2:], *room)
        size = graphics.pixels_in(*cells)
        if self._scaled is None or self._scaled.size != size:
            self._scaled = await asyncio.to_thread(_scale, picture, self.boxes, size, self._limit, window)
        image = (await asyncio.to_thread(graphics.drawing, self.decorate(self._scaled), self.app.no_color))()
        image.styles.width, image.styles.height = cells
        if self.is_attached:  # It may have been removed meanwhile.
            with self.app.batch_update():
                self.remove_children()
                await self.mount(image)


def _scale(
    picture: Picture, boxes: tuple[Box, ...], size: tuple[int, int], limit: tuple[int, int] | None, window: Region
) -> "Image":
    from PIL import Image, ImageDraw

    from vlmchat.pictures import edit

    coarse = graphics.terminal.graphics == "blocks"
    whole = edit.to_image(edit.draw_boxes(picture, boxes) if boxes and not coarse else picture)
    if limit and limit[0] < whole.width:
        whole = whole.resize(limit, Image.Resampling.LANCZOS, reducing_gap=2)
    x0, y0, width, height = window
    across, down = whole.width / picture.width, whole.height / picture.height
    part = x0 * across, y0 * down, min((x0 + width) * across, whole.width), min((y0 + height) * down, whole.height)
    image = whole.resize(size, Image.Resampling.LANCZOS, part, reducing_gap=2)
    if coarse:  # Lines drawn before scaling would fade away, and labels could not be read.
        inks, x, y = edit.inks(boxes), (size[0] - 1) / width, (size[1] - 1) / height
        for box in boxes:
            if box.picture_sha256 == picture.sha256:
                (left, right), (top, bottom) = sorted((box.left, box.right)), sorted((box.top, box.bottom))
                corners = [
                    round(edge) for edge in ((left - x0) * x, (top - y0) * y, (right - x0) * x, (bottom - y0) * y)
                ]
                ImageDraw.Draw(image).rectangle(corners, outline=inks[box.label])
    return image
