"""Whether a picture is print: a page, a receipt, a screenshot. Print is worth more tiles, and a photo is not."""

from collections.abc import Callable

from PIL import Image, ImageChops

_COLUMNS, _ROWS = 1024, 160
_FAINT_DEPTH, _INK_DEPTH, _PAPER_RANGE = 16, 40, 16
_LEAST_INK = 0.004


def looks_like_print(image: Image.Image) -> bool:
    """Print is thin, strong strokes on even paper. A photo's strokes are mostly faint, or lie on an uneven ground.

    Only some rows are looked at, so this takes a few milliseconds at any size.
    """
    size = min(image.width, _COLUMNS), min(image.height, _ROWS)
    rows, pixels = image.resize(size, Image.Resampling.NEAREST).convert("L"), size[0] * size[1]
    if sum(rows.histogram()[:64]) > 0.7 * pixels:  # A dark theme.
        rows = ImageChops.invert(rows)
    paper = _across(ImageChops.darker, _across(ImageChops.lighter, rows))
    unevenness = ImageChops.subtract(_across(ImageChops.lighter, paper), _across(ImageChops.darker, paper))
    depth = ImageChops.subtract(paper, rows)
    ink = sum(depth.histogram(unevenness.point(lambda spread: 255 * (spread < _PAPER_RANGE)))[_INK_DEPTH:])
    other_strokes = sum(depth.histogram()[_FAINT_DEPTH:]) - ink
    return ink > max(_LEAST_INK * pixels, 0.6 * other_strokes)


def _across(pick: Callable[[Image.Image, Image.Image], Image.Image], rows: Image.Image) -> Image.Image:
    """The lightest or darkest of the 27 pixels around each one in its row."""
    for reach in (1, 3, 9):
        rows = pick(rows, pick(_rolled(rows, reach), _rolled(rows, -reach)))
    return rows


def _rolled(rows: Image.Image, columns: int) -> Image.Image:
    """As `ImageChops.offset`, which before Pillow 13 is 100 times slower, and lets no other thread run."""
    rolled = Image.new(rows.mode, rows.size)
    rolled.paste(rows, (columns % rows.width, 0))
    rolled.paste(rows, (columns % rows.width - rows.width, 0))
    return rolled
