"""A picture in block characters, for terminals without graphics. Each cell shows 2x2 pixels in two colours."""

import numpy as np
from PIL import Image
from rich.color import Color
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

SHAPES = {
    "▀": (1, 1, 0, 0),
    "▌": (1, 0, 1, 0),
    "▘": (1, 0, 0, 0),
    "▝": (0, 1, 0, 0),
    "▖": (0, 0, 1, 0),
    "▗": (0, 0, 0, 1),
    "▚": (1, 0, 0, 1),
}
"""The quarters that each inks, in reading order. Swapping ink and paper gives all the other shapes."""
_FAINT = 150
"""A shape must lower the squared error by this much to replace the half block, which every font has."""


def lines(image: Image.Image) -> list[Strip]:
    """Each cell gets the shape and the two colours with the least squared error."""
    rows, columns = image.height // 2, image.width // 2
    cells = np.asarray(image, np.float32).reshape(rows, 2, columns, 2, 3).swapaxes(1, 2).reshape(rows, columns, 4, 3)
    inked = np.array([*SHAPES.values()], np.float32)
    count = inked.sum(1, keepdims=True)
    inks, papers = inked / count @ cells, (1 - inked) / (4 - count) @ cells  # [rows, columns, shapes, 3]
    explained = (count * inks**2 + (4 - count) * papers**2).sum(-1)
    explained[..., 0] += _FAINT
    best = explained.argmax(-1)
    down, across = np.indices(best.shape)
    colours = (each[down, across, best].round().astype(int).tolist() for each in (inks, papers))
    shapes = np.array([*SHAPES])[best].tolist()
    return [Strip(map(_cell, *row), columns).simplify() for row in zip(shapes, *colours, strict=True)]


def _cell(shape: str, ink: list[int], paper: list[int]) -> Segment:
    return Segment(" " if ink == paper else shape, Style.from_color(Color.from_rgb(*ink), Color.from_rgb(*paper)))


class Blocks(Widget):
    ALLOW_SELECT = False

    def __init__(self, drawn: list[Strip]) -> None:
        super().__init__()
        self._drawn = drawn

    def render_line(self, y: int) -> Strip:
        return self._drawn[y] if y < len(self._drawn) else Strip.blank(self.size.width)
