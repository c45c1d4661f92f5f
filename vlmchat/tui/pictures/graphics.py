"""The picture widget that suits this terminal, imported when the first picture is shown."""

import io
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from vlmchat.tui.terminal import Terminal

if TYPE_CHECKING:
    from PIL.Image import Image
    from textual.widget import Widget

terminal = Terminal()
"""Set at launch: a process has one terminal."""
_importing = threading.Lock()


def drawing(image: "Image", no_color: bool) -> Callable[[], "Widget"]:
    """What makes the widget for an image of `pixels_in` its cells. It takes a moment, so call it in a thread."""
    if terminal.graphics == "blocks" and not no_color:
        from vlmchat.tui.pictures import blocks

        return partial(blocks.Blocks, blocks.lines(image))
    return partial(_library_widget(no_color), image)


def _library_widget(no_color: bool) -> Callable[..., "Widget"]:
    with _importing:
        # On import the library would question the terminal, whose replies now go to Textual. So it is shown no
        # terminal, and given the cell size in the way that it takes from web terminals.
        os.environ.update(TEXTUAL_CELL_WIDTH=str(terminal.cell_width), TEXTUAL_CELL_HEIGHT=str(terminal.cell_height))
        stdout = sys.__stdout__
        if "textual_image.widget" not in sys.modules:
            sys.__stdout__ = io.StringIO()  # type: ignore[misc, assignment]  # final for type checkers only
        try:
            from textual_image import widget
        finally:
            sys.__stdout__ = stdout  # type: ignore[misc]
        if terminal.graphics == "sixel":
            from vlmchat.tui.pictures.sixel import mend

            mend()
    if no_color:
        return widget.UnicodeImage
    return widget.SixelImage if terminal.graphics == "sixel" else widget.TGPImage


def cells_for(width: int, height: int, columns: int, rows: int) -> tuple[int, int]:
    """The most cells, up to `columns` by `rows`, that have the shape of a picture of this size."""
    across, down = width / terminal.cell_width, height / terminal.cell_height
    scale = min(columns / across, rows / down)
    return max(1, round(across * scale)), max(1, round(down * scale))


def pixels_in(columns: int, rows: int) -> tuple[int, int]:
    if terminal.graphics == "blocks":
        return columns * 2, rows * 2
    return columns * terminal.cell_width, rows * terminal.cell_height
