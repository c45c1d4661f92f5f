"""A page as Markdown without a language model: from its text layer where that shows, and by OCR for the rest."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from difflib import SequenceMatcher

from PIL import Image

from vlmchat.documents import layout
from vlmchat.documents.scans import LEGIBLE, Ocr
from vlmchat.pictures import edit, load
from vlmchat.pictures.source import Layer, TextBox
from vlmchat.request import Pages, Picture

Read = Callable[[Picture], Awaitable[tuple[str, str]]]
"""Gives a page's Markdown, and what is wrong with it."""

_PICTURE = "<!-- picture -->"
_SURE, _LARGEST_DOUBT = 0.9, 0.25
"""A line's confidence, and the share of a page's text that may have less."""
_VIETNAMESE = re.compile("(?is)(?=.*đ)(?=.*[êôơư])")
"""The model lacks many of its letters, and leaves them out with full confidence."""
_UNSURE = "the OCR model is unsure of much of it, as of handwriting, a poor scan or a script that it does not know"


async def extract(picture: Picture, ocr: Ocr, without_ocr: Read) -> tuple[str, str]:
    """A `Read` for a page of a file. `without_ocr` reads scans when that model is not available."""
    assert isinstance(picture.origin, Pages)
    layer = await asyncio.to_thread(_layer, picture.origin)
    if not ocr.available and layer.scanned:
        return await without_ocr(picture)
    if not layer.words or (ocr.available and await _disagrees(layer, ocr)):
        text, flaw = await _recognised(edit.to_image(picture), ocr)
        return text or _PICTURE, flaw
    blocks, flaw = [*map(layout.to_markdown, layer.words)], ""
    if layer.rest and ocr.available:
        text, flaw = await _recognised(layer.rest, ocr)
        blocks += [_PICTURE, text] * bool(text)
    elif layer.rest:
        blocks.append("<!-- any words inside this page's pictures were not read -->")
    return "\n\n".join(blocks), flaw


def _layer(page: Pages) -> Layer:
    with load.open_document(page.file) as source:
        return source.layer(int(page.selection) - 1)


async def _disagrees(layer: Layer, ocr: Ocr) -> bool:
    """Whether a line shows other letters than the layer gives it, as from a font with a wrong character map."""
    if layer.sample is None:
        return False
    text, image = layer.sample
    lines = [line for line in sorted(await ocr.lines(image), key=lambda line: line.left) if line.confidence >= 0.97]
    shown, given = "".join(line.text for line in lines).replace(" ", ""), text.replace(" ", "")
    return 2 * len(shown) > len(given) and SequenceMatcher(None, shown, given, autojunk=False).ratio() < 0.7


async def _recognised(image: Image.Image, ocr: Ocr) -> tuple[str, str]:
    def length(line: TextBox) -> float:
        return (line.right - line.left) / line.size

    # What is short and illegible is mostly no text: a logo, a tick, a stain.
    lines = [line for line in await ocr.lines(image) if line.confidence >= LEGIBLE or length(line) > 4]
    unsure = sum(length(line) for line in lines if line.confidence < _SURE)
    text = layout.to_markdown(
        [line if line.confidence >= LEGIBLE else replace(line, text="(illegible)") for line in lines]
    )
    return text, _UNSURE * bool(unsure > _LARGEST_DOUBT * sum(map(length, lines)) or _VIETNAMESE.match(text))
