"""Cutting very tall or wide pictures (strips) into overlapping parts that a model can read.

It happens on the way to the model, since only the model decides whether cutting gains anything. Everywhere else, in
front ends, history, costs and boxes, a strip stays one picture.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import TYPE_CHECKING

from vlmchat.backends.shown import LEGIBLE_SCALE
from vlmchat.events import Box, Notice, PictureCost
from vlmchat.request import Detail, Part, Picture, Region, Request, Turn

if TYPE_CHECKING:
    from vlmchat.families.base import Family

_OVERLAP = 0.125
"""Of a strip's short side: two or three lines of a phone's text, so each line is whole in some part."""
_MOST_PARTS = 16
_LEAST_GAIN = 1.3
"""Parts must show a strip this many times larger than it is seen whole."""
_CONTEXT_SHARE = 0.7
"""What a message's pictures may fill before its strips get fewer, longer parts."""
_GUESSED_SIDE, _GUESSED_TOKENS = 2048, 1000
"""What is assumed of a model whose preprocessing is unknown."""
_ASKS_FOR_BOXES = re.compile(r"(?i)\b(b?box(es)?|bbox_2d|bounding|coordinates?|locate|detect|point (at|to|out))\b")

Measure = Callable[[Picture], PictureCost | None]
"""What a model makes of a picture, judging by its size alone. `None` when that is unknown."""


@dataclass(frozen=True)
class Cut:
    """A request with parts in place of its strips, and the way back from the answer to whole pictures."""

    request: Request
    wholes: tuple[tuple[Picture, int], ...]
    """Each picture of the original request, and the number of its parts."""
    notices: tuple[Notice, ...]
    """About the newest turn."""

    def costs(self, seen: Sequence[PictureCost]) -> tuple[PictureCost, ...]:
        """One for each whole picture, from one for each picture of the prompt, which may have lost its oldest turns."""
        merged, left = [], list(seen)
        for picture, count in reversed(self.wholes):
            if len(left) >= count:
                merged.append(_total(picture, left[-count:]))
                del left[-count:]
        return tuple(reversed(merged))

    def boxes(self, found: Sequence[Box]) -> tuple[tuple[Box, ...], list[Notice]]:
        """Those that lie in a whole picture. Coordinates do not say which part of a strip they mean."""
        uncut = {picture.sha256 for picture, count in self.wholes if count == 1}
        placed = tuple(box for box in found if box.picture_sha256 in uncut)
        lost = Notice(
            "The answer's coordinates are not given as boxes, because they may mean any part of the long picture."
            ' Ask again with the word "locate", or crop the picture.'
        )
        return placed, [lost] * (len(placed) < len(found))


def cut_for(request: Request, family: "Family", device: str, context_tokens: int) -> Cut:
    """For a local model. One that sees one picture at a time, or is asked for boxes and gives them, gets no parts."""
    pictures = [picture for turn in request.turns for picture in turn.pictures]
    measure, newest = partial(family.cost, detail=request.detail, device=device), request.turns[-1]
    if sees_one_picture(family):
        reason = "this model sees one picture at a time"
    elif pictures and _ASKS_FOR_BOXES.search(newest.text) and _gives_boxes(family, pictures[-1], device):
        reason = "boxes need it whole"
    else:
        return cut(request, measure, context_tokens)
    notices = tuple(
        Notice(f"The model sees {picture.name or 'the picture'} much reduced: {reason}. Crop it to show more detail.")
        for picture in newest.pictures
        if _is_strip(picture) and _seen(picture, measure)[0] < LEGIBLE_SCALE
    )
    return Cut(request, tuple((picture, 1) for picture in pictures), notices)


def cut(request: Request, measure: Measure = lambda _: None, context_tokens: int = 32_768) -> Cut:
    """The defaults suit a server, whose preprocessing is unknown."""
    turns, wholes, notices = [], [], []
    for turn in request.turns:
        counts = _counts(turn.pictures, request.detail, measure, context_tokens)
        wholes += [(picture, counts[picture]) for picture in turn.pictures]
        turns.append(Turn(turn.role, tuple(each for part in turn.parts for each in _in_parts(part, counts))))
        notices = [
            Notice(f"The model sees {picture.name or 'the picture'} in {count} overlapping parts, as it is very long.")
            for picture, count in counts.items()
            if count > 1
        ]
    return Cut(replace(request, turns=tuple(turns)), tuple(wholes), tuple(notices))


def cost(family: "Family", picture: Picture, detail: Detail, device: str) -> tuple[PictureCost | None, int]:
    """What a picture costs in a message of its own, and in how many parts it is seen."""
    measure = partial(family.cost, detail=detail, device=device)
    count = 1 if sees_one_picture(family) else _counts([picture], detail, measure, family.context_tokens)[picture]
    each = measure(_part_shape(picture, count))
    return each and _total(picture, [each] * count), count


def regions(width: int, height: int, count: int) -> list[Region]:
    """Parts of one size that cover the picture, from the top or the left."""
    short, long = sorted((width, height))
    length = ceil((long + (count - 1) * round(short * _OVERLAP)) / count)
    starts = [round(index * (long - length) / max(count - 1, 1)) for index in range(count)]
    return [(0, start, width, length) if height > width else (start, 0, length, height) for start in starts]


def sees_one_picture(family: "Family") -> bool:
    return family.wiring in ("prefix", "cross")


def _gives_boxes(family: "Family", picture: Picture, device: str) -> bool:
    import numpy as np

    from vlmchat.families.prompt import Slot

    return family.frame(Slot(picture, family.picture_layout(picture, "low", device), np.empty(0, np.int64))) is not None


def _is_strip(picture: Picture) -> bool:
    """Print is one sooner than a photo. A tall photo is mostly a feed or a comic, but a wide one is a panorama."""
    aspect = 3 if picture.document else 4 if picture.height > picture.width else 12
    return not picture.pair and max(picture.width, picture.height) > aspect * min(picture.width, picture.height)


def _counts(pictures: Sequence[Picture], detail: Detail, measure: Measure, context_tokens: int) -> dict[Picture, int]:
    """The number of parts for each picture of one message. Its strips share the tokens that the others leave."""
    counts = dict.fromkeys(pictures, 1)
    if detail != "low" and (strips := [picture for picture in pictures if _is_strip(picture)]):
        others = sum(_seen(picture, measure)[1] for picture in pictures if not _is_strip(picture))
        tokens = (_CONTEXT_SHARE * context_tokens - others) / len(strips)
        counts |= {strip: _count(strip, measure, tokens) for strip in strips}
    return counts


def _count(strip: Picture, measure: Measure, most_tokens: float) -> int:
    """The fewest parts that are legible, or else nearly as large as the tokens allow."""
    short, long = sorted((strip.width, strip.height))
    scales = {}
    for count in range(1, min(long // short, _MOST_PARTS) + 1):
        scale, tokens = _seen(_part_shape(strip, count), measure)
        if count == 1 or count * tokens <= most_tokens:
            scales[count] = scale
    best = max(scales.values())
    if scales[1] >= LEGIBLE_SCALE or best < _LEAST_GAIN * scales[1]:
        return 1
    enough = LEGIBLE_SCALE if best >= LEGIBLE_SCALE else 0.95 * best
    return min(count for count, scale in scales.items() if scale >= enough)


def _part_shape(picture: Picture, count: int) -> Picture:
    """A stand-in for one part, of which only the size is right."""
    *_, width, height = regions(picture.width, picture.height, count)[0]
    return replace(picture, width=width, height=height)


def _seen(picture: Picture, measure: Measure) -> tuple[float, int]:
    """The scale at which the model sees a picture, and the tokens that it takes."""
    if known := measure(picture):
        return min(known.width / picture.width, known.height / picture.height, 1), known.tokens
    return min(_GUESSED_SIDE / max(picture.width, picture.height), 1), _GUESSED_TOKENS


def _in_parts(part: Part, counts: dict[Picture, int]) -> list[Part]:
    if not isinstance(part, Picture) or (count := counts[part]) == 1:
        return [part]
    from vlmchat.pictures import edit

    image = edit.to_image(part)
    crops = [image.crop((x, y, x + width, y + height)) for x, y, width, height in regions(*image.size, count)]
    name = f"each part of {part.name or 'the picture'}"
    parts = [Picture.of(*crop.size, crop.tobytes(), name, part.document) for crop in crops]
    order = "top to bottom" if part.height > part.width else "left to right"
    return [*parts, f"(The last {count} pictures are overlapping parts of one long picture, from {order}.)"]


def _total(picture: Picture, parts: Sequence[PictureCost]) -> PictureCost:
    """Its size is that of the whole picture at the parts' scale."""
    shape, first = _part_shape(picture, len(parts)), parts[0]
    return PictureCost(
        round(first.width * picture.width / shape.width),
        round(first.height * picture.height / shape.height),
        sum(part.tiles for part in parts),
        sum(part.tokens for part in parts),
    )
