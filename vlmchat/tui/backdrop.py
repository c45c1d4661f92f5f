"""Widgets that cost a frame little. Each frame draws every container under the changed cells, however hidden."""

from textual.geometry import Size
from textual.reactive import Reactive
from textual.widget import Widget


class Growing(Widget):
    """Its content's size comes from a layout, so a change of it needs no second frame, as Textual supposes."""

    virtual_size = Reactive(Size(0, 0), repaint=False)


class Backdrop(Growing):
    """A container of one colour, with no border or text of its own. It is not styled line by line."""

    BLANK = True
