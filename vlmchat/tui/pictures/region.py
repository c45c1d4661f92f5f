"""A preview on which a region is chosen with keys or the mouse."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Offset, clamp
from textual.message import Message

from vlmchat.request import Region
from vlmchat.tui.pictures import graphics
from vlmchat.tui.pictures.preview import Preview

if TYPE_CHECKING:
    from PIL.Image import Image

STEPS = 20
"""How many key presses cross the picture."""
ARROWS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


class RegionPicker(Preview, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key, f"nudge({x}, {y}, 0, 0)", show=False) for key, (x, y) in ARROWS.items()),
        *(Binding(f"shift+{key}", f"nudge(0, 0, {x}, {y})", show=False) for key, (x, y) in ARROWS.items()),
        Binding("plus,equals_sign", "nudge(-1, -1, 2, 2)", show=False),
        Binding("z", "zoom", show=False),
        Binding("minus", "nudge(1, 1, -2, -2)", show=False),
    ]

    @dataclass
    class Changed(Message):
        pass

    chosen: Region | None = None
    """In the picture's pixels."""
    zoomed = False
    """Whether the chosen region fills the view."""
    _drag_start: Offset | None = None

    def choose(self, region: Region | None) -> None:
        self.chosen = region
        self.zoomed = self.zoomed and region is not None
        self.zoom(region if self.zoomed else None)
        self.post_message(self.Changed())

    def action_zoom(self) -> None:
        """Without a region, into the middle: twice as large, and as much as then fills the view."""
        assert self.picture
        self.zoomed, whole = not self.zoomed, (self.picture.width, self.picture.height)
        view = self.size.width * graphics.terminal.cell_width, self.size.height * graphics.terminal.cell_height
        scale = 2 * min(view[0] / whole[0], view[1] / whole[1]) or 1
        width, height = (clamp(round(seen / scale), 1, side) for seen, side in zip(view, whole, strict=True))
        self.choose(self.chosen or ((whole[0] - width) // 2, (whole[1] - height) // 2, width, height))

    def action_nudge(self, right: int, down: int, wider: int, taller: int) -> None:
        """The first press shows a region in the middle."""
        assert self.picture
        sides = self.picture.width, self.picture.height
        if self.chosen is None:
            self.choose((sides[0] // 4, sides[1] // 4, max(1, sides[0] // 2), max(1, sides[1] // 2)))
            return
        left, width = _nudged(self.chosen[0], self.chosen[2], right, wider, sides[0])
        top, height = _nudged(self.chosen[1], self.chosen[3], down, taller, sides[1])
        self.choose((left, top, width, height))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._drag_start = event.screen_offset
        self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._drag_start is not None and self.picture and self.children and not self.zoomed:
            shown, start, end = self.children[0].region, self._drag_start, event.screen_offset
            left, width = _dragged(start.x - shown.x, end.x - shown.x, shown.width, self.picture.width)
            top, height = _dragged(start.y - shown.y, end.y - shown.y, shown.height, self.picture.height)
            if shown and (left, top, width, height) != self.chosen:
                self.choose((left, top, width, height))

    def on_mouse_up(self) -> None:
        self._drag_start = None
        self.release_mouse()

    def decorate(self, image: "Image") -> "Image":
        from PIL import ImageDraw

        if self.chosen is None or self.picture is None or self.zoomed:
            return image
        left, top, width, height = self.chosen
        x, y = image.width / self.picture.width, image.height / self.picture.height
        x0, y0 = int(left * x), int(top * y)
        x1, y1 = max(x0 + 1, round((left + width) * x)), max(y0 + 1, round((top + height) * y))
        marked = image.point(lambda value: value * 2 // 5)
        marked.paste(image.crop((x0, y0, x1, y1)), (x0, y0))
        line = 1 + image.width // 500
        ImageDraw.Draw(marked).rectangle((x0 - line, y0 - line, x1 + line - 1, y1 + line - 1), None, "#f5a623", line)
        return marked


def _nudged(start: int, length: int, move: int, grow: int, side: int) -> tuple[int, int]:
    step = max(1, side // STEPS)
    grown = clamp(length + grow * step, min(step, length), side)
    if grow and grown == length:
        return start, length
    return clamp(start + move * step, 0, side - grown), grown


def _dragged(first_cell: int, last_cell: int, cells: int, side: int) -> tuple[int, int]:
    """Start and length in pixels, with both cells inside."""
    cells = max(cells, 1)
    low, high = sorted(clamp(cell, 0, cells - 1) for cell in (first_cell, last_cell))
    start = low * side // cells
    return start, max(1, (high + 1) * side // cells - start)
