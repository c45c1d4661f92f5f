"""A PDF page's text layer: all of it, or only what shows when the page is drawn, and where."""

import cmath
import ctypes
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from PIL import Image, ImageChops, ImageOps
from pypdfium2 import raw

from vlmchat.pictures.source import Layer, PageText, TextBox

_FEW_CHARACTERS = 400
"""A scan may have this many in stamps and headers."""
_PICTURED_SHARE = 0.1
_OUTLINES = 50
"""So many shapes on a page with few characters may be letters."""
_CHECKED_SIDE, _READ_SIDE = 900, 1800
_LEAST_CONTRAST = 24
_LEAST_HEIGHT_PX = 2
_UNDRAWN = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_SOFT_HYPHEN = re.compile("[\x02\xad\ufffe]")
_WORD = re.compile(r"\S+")
_LINE_BOUND_WORD = re.compile(r"[^\s\x02\ufffe]+[\x02\ufffe]?")
"""PDFium puts no line break after the hyphen of a divided word."""
_LIGATURE = re.compile("[\ufb00-\ufb06]")


def read(document: Any, index: int, visible_only: bool) -> PageText:
    """`visible_only` changes the open document, which is then not fit for drawing that page."""
    with _opened(document, index) as (page, layer):
        if _is_unmapped(layer):
            return PageText()
        if visible_only:
            drawn = _Drawn(page, layer, _CHECKED_SIDE)
            kept = _WORD.sub(lambda word: word[0] * drawn.shows(word), _letters(layer))
            text = re.sub(" +", " ", _whole(kept))
        else:
            text = layer.get_text_range()
        text = _SOFT_HYPHEN.sub("", text).replace("\r\n", "\n").strip()
        return PageText(text, len(text) < _FEW_CHARACTERS and _is_pictured(page))


def placed(document: Any, index: int) -> Layer:
    """It changes the open document too."""
    with _opened(document, index) as (page, layer):
        letters = _letters(layer)
        if not letters.strip() or _is_unmapped(layer):
            return Layer()
        drawn, words = _Drawn(page, layer, _READ_SIDE), [*_LINE_BOUND_WORD.finditer(letters)]
        shown = [word for word in words if drawn.shows(word)]
        hidden = "".join(word[0] for word in {*words} - {*shown})
        # Letters of other scripts may be missing here only for want of a font, which `pdf` finds for its pictures.
        if 4 * len(shown) < len(words) or any(letter.isalpha() and letter > "\u036f" for letter in hidden):
            return Layer()
        directions: dict[int, list[TextBox]] = {}
        for word in shown:
            degrees, box = _place(layer, word)
            directions.setdefault(degrees, []).append(box)
        pictured = _is_pictured(page)
        return Layer(
            tuple(sorted(directions.values(), key=len, reverse=True)),
            pictured and sum(len(word[0]) + 1 for word in shown) < _FEW_CHARACTERS,
            drawn.ground if pictured else None,
            drawn.sample(max(re.finditer(r"\S[^\r\n\x02\ufffe]{0,60}", letters), key=lambda line: len(line[0]))),
        )


@contextmanager
def _opened(document: Any, index: int) -> Iterator[tuple[Any, Any]]:
    """The page and its text layer."""
    with closing(document[index]) as page:
        # Filled-in fields and notes are text only once they are part of the page, and that is loaded again.
        if not raw.FPDFPage_GetAnnotCount(page) or not _flatten(page):
            with closing(page.get_textpage()) as layer:
                yield page, layer
            return
    with closing(document[index]) as page, closing(page.get_textpage()) as layer:
        yield page, layer


def _flatten(page: Any) -> bool:
    annotations = [raw.FPDFPage_GetAnnot(page, index) for index in range(raw.FPDFPage_GetAnnotCount(page))]
    kinds = set(map(raw.FPDFAnnot_GetSubtype, annotations))
    for annotation in annotations:
        raw.FPDFPage_CloseAnnot(annotation)
    return kinds != {raw.FPDF_ANNOT_LINK} and raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS


def _is_unmapped(layer: Any) -> bool:
    """Whether its fonts mostly do not say which letters they draw."""
    sample = range(0, count := layer.count_chars(), count // 8 + 1)
    return sum(raw.FPDFText_HasUnicodeMapError(layer, index) == 1 for index in sample) > len(sample) / 2


def _letters(layer: Any) -> str:
    """One for each of PDFium's indices, so surrogates stay apart."""
    return "".join(chr(min(raw.FPDFText_GetUnicode(layer, index), 0x10FFFF)) for index in range(layer.count_chars()))


def _whole(letters: str) -> str:
    return letters.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _place(layer: Any, word: re.Match[str]) -> tuple[int, TextBox]:
    """The direction of a word's writing, and its place on a page that is turned by that."""
    first, matrix, name = word.start(), raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    x, y = ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetMatrix(layer, first, matrix)
    raw.FPDFText_GetCharOrigin(layer, first, x, y)
    raw.FPDFText_GetFontInfo(layer, first, name, len(name), None)
    degrees = round(math.degrees(math.atan2(matrix.b, matrix.a)) / 10) * 10 % 360
    turn = cmath.rect(1, -math.radians(degrees))
    ends = [layer.get_charbox(index, loose=True) for index in (first, word.end() - 1)]
    corners = [complex(*box[at : at + 2]) * turn for box in ends for at in (0, 2)]
    xs, height = [corner.real for corner in corners], abs((corners[1] - corners[0]).imag)
    size = abs(raw.FPDFText_GetFontSize(layer, first)) * math.hypot(matrix.c, matrix.d)
    size = max(size if size > height / 4 else height, 1)  # A Type 3 font has a scale of its own.
    middle = -(complex(x.value, y.value) * turn).imag - size / 3
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), _SOFT_HYPHEN.sub("-", _whole(word[0])))
    return degrees, TextBox(text, min(xs), max(xs), middle, size, b"bold" in name.value.lower())


def _is_pictured(page: Any) -> bool:
    shapes = [*islice(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]), _OUTLINES)]
    width, height = page.get_size()
    images = [each for each in shapes if each.type == raw.FPDF_PAGEOBJ_IMAGE]
    boxes = [each.get_bounds() for each in images]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    # An image inside a form has its bounds in the form's units.
    return len(shapes) == _OUTLINES or area > _PICTURED_SHARE * width * height or any(each.level for each in images)


class _Drawn:
    """A page with and without its text, which tells what is white on white, covered, clipped or switched off."""

    def __init__(self, page: Any, layer: Any, side: int) -> None:
        self._page, self._layer, self._undrawn = page, layer, set()
        self._least_px = _LEAST_HEIGHT_PX * side / _CHECKED_SIDE
        scale = side / max(page.get_size())
        self._with_text = page.render(scale=scale).to_pil().convert("RGB")
        for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
            if raw.FPDFTextObj_GetTextRenderMode(run) in _UNDRAWN:
                self._undrawn.add(ctypes.addressof(run.raw.contents))
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
        self.ground: Image.Image = page.render(scale=scale).to_pil().convert("RGB")
        self._ink = ImageChops.difference(self._with_text, self.ground)

    def _box(self, letters: re.Match[str]) -> tuple[int, int, int, int] | None:
        """`None` for what is off the page, or too small to read."""
        ink = self._ink
        ends = [self._layer.get_charbox(index, loose=True) for index in (letters.start(), letters.end() - 1)]
        xs, ys = zip(*(_pixel(self._page, ink, *box[at : at + 2]) for box in ends for at in (0, 2)), strict=True)
        box = max(min(xs), 0), max(min(ys), 0), min(max(xs), ink.width), min(max(ys), ink.height)
        is_off = min(box[2] - box[0], box[3] - box[1]) < 1
        return None if is_off or min(max(xs) - min(xs), max(ys) - min(ys)) < self._least_px else box

    def shows(self, word: re.Match[str]) -> bool:
        run = raw.FPDFText_GetTextObject(self._layer, word.start())
        if not run or ctypes.addressof(run.contents) in self._undrawn or not (box := self._box(word)):
            return False
        is_inked = _strongest(self._ink.crop(box)) >= _LEAST_CONTRAST
        return is_inked and _stands_out(self._layer, word.start(), self.ground.crop(box))

    def sample(self, line: re.Match[str]) -> tuple[str, Image.Image] | None:
        box = self._box(line)
        return box and (_whole(line[0]), ImageOps.expand(self._with_text.crop(box), 16, "white"))


def _pixel(page: Any, image: Image.Image, x: float, y: float) -> tuple[int, int]:
    across, down = ctypes.c_int(), ctypes.c_int()
    raw.FPDF_PageToDevice(page, 0, 0, *image.size, 0, x, y, across, down)
    return across.value, down.value


def _strongest(difference: Image.Image) -> int:
    return max(difference.tobytes())


def _stands_out(layer: Any, index: int, ground: Image.Image) -> bool:
    """Whether a letter's own colour differs from what is behind it. The ink in its place may be another word's."""
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    if not raw.FPDFText_GetFillColor(layer, index, red, green, blue, alpha):
        return True
    own = Image.new("RGB", ground.size, (red.value, green.value, blue.value))
    return _strongest(ImageChops.difference(own, ground)) * alpha.value >= _LEAST_CONTRAST * 255
