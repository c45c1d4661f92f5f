"""What a decoder offers to `load`, and how it gives up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from PIL import Image

from vlmchat.errors import InputError
from vlmchat.request import Region


class UnusableError(InputError):
    """`cause` is a clause such as "it is empty"; `load` puts the file's name before it."""


@dataclass(frozen=True)
class Page:
    """An upright, opaque RGB image, and the part of the original that it shows if that is not all, pixel for pixel."""

    image: Image.Image
    region: Region | None = None
    notices: tuple[str, ...] = ()
    """Clauses that follow the file's name."""
    has_text: bool = False
    member: str = ""
    """The file inside a portfolio that it comes from."""


@dataclass(frozen=True)
class PageText:
    """A page's text layer."""

    text: str = ""
    scanned: bool = True
    """The page may show words that `text` lacks."""


@dataclass(frozen=True)
class TextBox:
    """A word or a line, at its place on a page that is turned so that it stands upright."""

    text: str
    left: float
    right: float
    middle: float
    """Its distance from the top."""
    size: float
    """Of its font, in the unit of the others."""
    bold: bool = False
    confidence: float = 1


@dataclass(frozen=True)
class Layer:
    """The words of a text layer that show. It has none if they cannot stand for the page."""

    words: tuple[list[TextBox], ...] = ()
    """For each direction of writing, the commonest first."""
    scanned: bool = True
    """Most of the page's words may be in pictures."""
    rest: Image.Image | None = None
    """The page drawn without them, if it has pictures."""
    sample: tuple[str, Image.Image] | None = None
    """A long line, and how it looks."""


@dataclass(frozen=True)
class Source:
    """An open file."""

    read: Callable[[int, Region | None], Page]
    """Decodes a region of the page with that index."""
    count: int = 1
    unit: Literal["page", "frame"] = "frame"
    main: int = 0
    """The index of the frame that stands for them all."""
    notices: tuple[str, ...] = ()
    """Clauses about the whole file."""
    text: Callable[[int, bool], PageText] = lambda index, visible_only: PageText()
    """Of the page with that index. Leaving out invisible text takes much longer."""
    layer: Callable[[int], Layer] = lambda index: Layer()


def some_of(names: Sequence[str], most: int = 32) -> str:
    """A list for a message."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def fit_region(region: Region, width: int, height: int) -> Region:
    """`region` without what overhangs the picture."""
    left, top, wide, high = region
    if not (0 <= left < width and 0 <= top < height and wide > 0 and high > 0):
        raise UnusableError(
            f"the region {left},{top},{wide},{high} lies outside its {width}x{height} pixels",
            "Give X,Y,W,H in the pixels of the upright picture.",
        )
    return left, top, min(wide, width - left), min(high, height - top)


def corners(region: Region) -> tuple[int, int, int, int]:
    left, top, width, height = region
    return left, top, left + width, top + height
