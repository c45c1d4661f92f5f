"""PDF pages, drawn by PDFium."""

import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import IO, Any

import pypdfium2

from vlmchat.pictures import fonts, glyph_maps, limits, text_layer
from vlmchat.pictures.portfolio import Opener, open_portfolio
from vlmchat.pictures.source import Page, Source, UnusableError, corners, fit_region, some_of
from vlmchat.request import Region
from vlmchat.text import one_line

DOTS_PER_INCH = 200
_SHORTEST_LONG_SIDE = 1024
_TEXT_CHARACTERS = 200
"""A page with more is print, whatever pictures it also holds."""
_MOST_LACKING = 0.05
"""The share of a page's different letters that may stay undrawn, with a notice: no font has every rare one."""
_PLEA = re.compile(r"(?is)(?=.*(acrobat|adobe|viewer|reader)).{,500}")
"""A portfolio's stock cover, which only asks for another program."""
_PDFIUM = threading.RLock()
"""PDFium crashes when two threads are inside it, even with different documents."""

_features: list[int] = []
"""What PDFium has met and does not support. It tells of a portfolio in no other way."""
if not pypdfium2.PdfUnspHandler.SINGLETON:  # A program that uses the Python API may have set one up.
    pypdfium2.PdfUnspHandler().setup(add_default=False)
pypdfium2.PdfUnspHandler.SINGLETON.handlers[__name__] = _features.append


@contextmanager
def open_pdf(file: IO[bytes], open_member: Opener) -> Iterator[Source]:
    """`open_member` opens a file inside a portfolio."""
    try:
        with _PDFIUM, _document(file) as document:
            is_portfolio = pypdfium2.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _features
            text, layer = partial(text_layer.read, document), partial(text_layer.placed, document)
            source = Source(partial(_read, file, document), len(document), "page", text=text, layer=layer)
            attached = [document.get_attachment(index) for index in range(document.count_attachments())]
            if not (is_portfolio and attached):
                yield replace(source, notices=_unread(attached))
                return
            cover = None if _is_stock_cover(document) else source
            with open_portfolio(cover, map(_member, attached), open_member) as portfolio:
                yield portfolio
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnusableError(
                "it is an encrypted PDF that needs a password", "Open it, save a copy without one, and attach that."
            ) from error
        raise UnusableError("it is an incomplete or damaged PDF", "Copy or download it again.") from error


@contextmanager
def _document(file: IO[bytes]) -> Iterator[Any]:
    _features.clear()
    with closing(pypdfium2.PdfDocument(file)) as document:
        if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise UnusableError(
                "it is an XFA form, which only Adobe's reader can draw", "Print it to a PDF there and attach that."
            )
        document.init_forms()  # Without this, filled-in fields are drawn empty.
        yield document


def _name(attachment: Any) -> str:
    try:
        return one_line(attachment.get_name()) or "a file"
    except (pypdfium2.PdfiumError, UnicodeError):
        return "a file"


def _member(attachment: Any) -> tuple[str, bytes]:
    try:
        return _name(attachment), bytes(attachment.get_data())
    except pypdfium2.PdfiumError:
        return _name(attachment), b""


def _unread(attached: list[Any]) -> tuple[str, ...]:
    """Of an ordinary PDF. An electronic invoice's XML repeats its pages, and a printer's settings are no content."""
    names = [name for name in map(_name, attached) if not name.lower().endswith((".xml", ".joboptions"))]
    return (f"has attached files that the model does not see: {some_of(names)}",) * bool(names)


def _is_stock_cover(document: Any) -> bool:
    with closing(document[0]) as page:
        return len(document) == 1 and _PLEA.fullmatch(page.get_textpage().get_text_range()) is not None


def _read(file: IO[bytes], document: Any, index: int, crop: Region | None) -> Page:
    page, needs, lacking = _draw(document, index)
    if mended := glyph_maps.mended(document, index):  # After drawing, which makes form fields part of the page.
        with _document(file := mended) as again:
            page, needs, lacking = _draw(again, index)
    if substitutes := {name: font for name, letters in needs.items() if (font := fonts.best_installed(letters))}:
        # A document keeps the fonts that it has loaded, so it is opened again.
        with fonts.substituting(substitutes), _document(file) as again:
            page, _, lacking = _draw(again, index)
    if lacking:
        sample = "".join(sorted(lacking)[:8])
        if len(lacking) > _MOST_LACKING * len(set().union(*needs.values())):
            raise UnusableError(
                f"page {index + 1} has text ({sample}) whose font is not in the PDF, and no font here can draw it",
                fonts.install_hint(lacking),
            )
        clause = f"has characters on page {index + 1} that no font here can draw: {sample}"
        page = replace(page, notices=(*page.notices, clause))
    if crop is None:
        return page
    region = fit_region(crop, *page.image.size)
    return replace(page, image=page.image.crop(corners(region)), region=region)


def _draw(document: Any, index: int) -> tuple[Page, fonts.Letters, set[str]]:
    """The page, and what `fonts.unembedded` finds on it."""
    with closing(document[index]) as page:
        width, height = page.get_size()
        scale = min(
            max(DOTS_PER_INCH / 72, _SHORTEST_LONG_SIDE / max(width, height)),
            0.99 * sqrt(limits.KEPT_PIXELS / (width * height)),
            limits.MAX_SIDE / max(width, height),
        )
        image = page.render(scale=scale).to_pil().convert("RGB")
        # The text of form fields and notes can be read only once it is part of the page, and that is loaded again.
        if pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY) != pypdfium2.raw.FLATTEN_SUCCESS:
            return _with_text(image, page)
    with closing(document[index]) as page:
        return _with_text(image, page)


def _with_text(image: Any, page: Any) -> tuple[Page, fonts.Letters, set[str]]:
    text = page.get_textpage()
    notices = ("uses a font that is not in it, so some of its text may be drawn as other letters",)
    drawn = Page(image, None, notices * fonts.is_garbled(text), text.count_chars() > _TEXT_CHARACTERS)
    return drawn, *fonts.unembedded(text)
