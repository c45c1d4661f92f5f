"""PP-OCRv6 on ONNX Runtime: it finds a page's lines of text and reads them.

It runs as a process of its own. Each page comes on stdin as a line with its size and then grey pixels, and the fields
of its `TextBox`es go to stdout as a line of JSON.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from vlmchat import machine
from vlmchat.backends.ort import ort

_DETECTION_PIXELS = 960 * 742
_SMALL_PRINT_PX = 11
"""Lines that the detector sees lower than this are looked for again, at twice the size."""
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[..., None, None]
_TEXT_LIKELY = 0.2
_UNCLIP = 1.6
"""The detector marks a line's core. The line reaches further by this many times its area over its perimeter."""
_LINE_HEIGHT, _LONGEST_LINE = 48, 3200
_SQUEEZE = 0.85
"""Time goes with a line's width. At 0.7 narrow letters begin to drop out, and at 0.5 most do."""
_PROBES, _SURE = 5, 0.9
"""So many lines tell which way up a page is: with less confidence, they are also read upside down."""
_FONT_SHARE = 0.8
"""Of a line's thickness."""


@dataclass(frozen=True)
class _Line:
    """A slanted box, in the page's pixels."""

    left: float
    middle: float
    """At its left end."""
    width: float
    height: float
    slope: float
    font_size: float


class Ocr:
    def __init__(self, detector: Path, recogniser: Path, settings: Path) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = machine.cores(), False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.set_denormal_as_zero", "1")  # They slow detection fourfold.
        self._detector, self._recogniser = (
            ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in (detector, recogniser)
        )
        published = yaml.load(settings.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._letters = ["", *published["PostProcess"]["character_dict"], " "]

    def read(self, page: Image.Image) -> list[dict[str, str | float]]:
        """`page` is grey, and may be askew, on its side or upside down."""
        scale = min(sqrt(_DETECTION_PIXELS / (page.width * page.height)), 1.5)
        lines = self._detect(page, scale)
        if sum(line.height - line.width for line in lines) > 0:
            lines = self._detect(page := page.transpose(Image.Transpose.ROTATE_90), scale)
        if lines and np.median([line.height for line in lines]) * scale < _SMALL_PRINT_PX:
            lines = self._detect(page, 2 * scale)
        crops = [_crop(page, line) for line in lines]
        longer = sorted(range(len(crops)), key=lambda index: -crops[index].width)[: max(len(crops) // 2, _PROBES)]
        said = {index: self._recognise(crops[index]) for index in longer[:: max(len(longer) // _PROBES, 1)]}
        upright = sum(confidence for _, confidence in said.values())
        turned = upright < _SURE * len(said) and sum(self._recognise(crops[at].rotate(180))[1] for at in said) > upright
        if turned:
            crops, said = [crop.rotate(180) for crop in crops], {}
        boxes = [
            _box(line, *(said.get(index) or self._recognise(crops[index])), _shift(line, lines), turned)
            for index, line in enumerate(lines)
        ]
        return boxes[::-1] if turned else boxes

    def _detect(self, page: Image.Image, scale: float) -> list[_Line]:
        width, height = (max(round(side * scale / 32), 1) * 32 for side in page.size)
        levels = np.asarray(page.resize((width, height), Image.Resampling.BILINEAR), np.float32) / 255
        marked = _run(self._detector, (levels - _MEAN) / _STD)[0] > _TEXT_LIKELY
        lines = []
        for rows, columns in _components(marked):
            if len(rows) >= 8:
                xs, ys = (columns + 0.5) * page.width / width, (rows + 0.5) * page.height / height
                lines.append(_line(xs, ys, page.height / height))
        return lines

    def _recognise(self, crop: Image.Image) -> tuple[str, float]:
        """Greedy CTC decoding, and the mean probability of the letters."""
        levels = np.asarray(crop, np.float32) / 127.5 - 1
        chances = _run(self._recogniser, np.stack([levels] * 3))
        if chances.shape[1] != len(self._letters):
            raise ValueError(f"it has {chances.shape[1]} letters, and its list has {len(self._letters)}")
        best = chances.argmax(axis=1)
        kept = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
        text = "".join(self._letters[index] for index in best[kept]).strip()
        return text, float(chances[kept, best[kept]].mean()) if text else 0.0


def _run(session: Any, image: NDArray[Any]) -> NDArray[np.float32]:
    output: NDArray[np.float32] = session.run(None, {session.get_inputs()[0].name: image[None]})[0][0]
    return output


def _components(marked: NDArray[np.bool_]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The rows and columns of each connected component, from the top: union-find over runs of marked pixels."""
    rows, edges = np.nonzero(np.diff(marked, axis=1, prepend=False, append=False))
    runs = list(zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True))
    parents = list(range(len(runs)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    by_row: dict[int, list[int]] = {}
    for index, (row, start, stop) in enumerate(runs):
        by_row.setdefault(row, []).append(index)
        for above in by_row.get(row - 1, ()):
            if runs[above][1] < stop and start < runs[above][2]:
                parents[root(index)] = root(above)
    groups: dict[int, list[tuple[int, int, int]]] = {}
    for index, run in enumerate(runs):
        groups.setdefault(root(index), []).append(run)
    for group in groups.values():
        columns = [np.arange(start, stop) for _, start, stop in group]
        yield np.repeat([row for row, _, _ in group], [*map(len, columns)]), np.concatenate(columns)


def _line(xs: NDArray[Any], ys: NDArray[Any], pixel: float) -> _Line:
    slope = float(np.polyfit(xs, ys, 1)[0]) if np.ptp(xs) > 3 * np.ptp(ys) else 0.0
    level = ys - slope * (xs - xs.min())
    width, height = float(np.ptp(xs)) + pixel, float(np.ptp(level)) + pixel
    margin = _UNCLIP * width * height / (2 * (width + height))
    middle = float(level.min() + level.max()) / 2
    thickness = len(xs) * pixel**2 / width  # Unlike the height, it does not grow with a bend.
    font_size = _FONT_SHARE * thickness * (1 + _UNCLIP * width / (width + thickness))
    return _Line(float(xs.min()) - margin, middle, width + 2 * margin, height + 2 * margin, slope, font_size)


def _shift(line: _Line, lines: list[_Line]) -> complex:
    """What levels a line with its row. The slope is that of the long lines nearby, as photographed paper bends."""
    slopes, widths, middles, lefts = np.array([(each.slope, each.width, each.middle, each.left) for each in lines]).T
    weights = widths**2 * (slopes != 0) / (1 + ((middles - line.middle) / (3 * line.height)) ** 4) + 1e-9
    overall = np.average(slopes, weights=widths**2)
    across = line.left + line.width / 2 - np.mean(lefts + widths / 2)
    return complex(overall * line.middle, -np.average(slopes, weights=weights) * across)


def _box(line: _Line, text: str, confidence: float, shift: complex, turned: bool) -> dict[str, str | float]:
    """Where a line stands once the page is upright."""
    centre = complex(line.left + line.width / 2, line.middle + line.slope * line.width / 2) + shift
    centre *= -1 if turned else 1
    reach = max(line.width / 2 - line.height / 6, 1)
    place = {"left": centre.real - reach, "right": centre.real + reach, "middle": centre.imag}
    return {"text": text, "confidence": confidence, "size": line.font_size, **place}


def _crop(page: Image.Image, line: _Line) -> Image.Image:
    shear = 1, 0, line.left, line.slope, 1, line.middle - line.height / 2
    size = max(round(line.width), 1), max(round(line.height), 1)
    level = page.transform(size, Image.Transform.AFFINE, shear, Image.Resampling.BILINEAR, fillcolor=255)
    width = _LINE_HEIGHT * line.width / line.height
    return level.resize((round(min(max(width * _SQUEEZE, min(width, 160), 32), _LONGEST_LINE)), _LINE_HEIGHT))


def main() -> None:
    ocr = Ocr(*map(Path, sys.argv[1:]))
    while header := sys.stdin.buffer.readline():
        width, height = map(int, header.split())
        page = Image.frombytes("L", (width, height), sys.stdin.buffer.read(width * height))
        print(json.dumps(ocr.read(page)), flush=True)


if __name__ == "__main__":
    main()
