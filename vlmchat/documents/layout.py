"""Layout analysis: Markdown from the places of a page's words, with its columns, tables, headings and lists."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

from vlmchat.documents import markdown
from vlmchat.pictures.source import TextBox

Row = list[TextBox]
"""What stands at one height, from the left. Its cells are parted by more than a space."""
Span = tuple[float, float]

_SAME_ROW, _WIDEST_SPACE, _SECTION_GAP = 0.55, 0.85, 3.5
"""In font sizes."""
_PROSE_SIZES = 11
"""The least width of a line of running text."""
_LONGEST_HEADING = 80
_AMOUNT = re.compile(r"\d[.,]\d\d$")
"""A total is often large or bold, and no heading."""
_BULLET = r"[-*\u2013\u2022\u00b7\u25aa\u25a0\u25cf\u25e6\uf0a7\uf0b7]"
_MARKER = rf"(?:{_BULLET}|\(?(?:\d\d?|[a-z])[.)])"


def to_markdown(boxes: Sequence[TextBox]) -> str:
    """`boxes` are words or lines of upright text, in any order."""
    if not boxes:
        return ""
    letters = "".join(box.text for box in boxes)
    directions = [*map(unicodedata.bidirectional, letters)]
    if directions.count("R") + directions.count("AL") > directions.count("L"):
        boxes = [replace(box, left=-box.right, right=-box.left) for box in boxes]
    size = median(box.size for box in boxes for _ in box.text)
    body = TextBox("", 0, 0, 0, size, bold=2 * sum(len(box.text) for box in boxes if box.bold) > len(letters))
    return "\n\n".join(block for region in _regions(_rows(boxes)) for block in _blocks(region, body))


def _rows(boxes: Sequence[TextBox]) -> list[Row]:
    rows: list[Row] = []
    for box in sorted(boxes, key=lambda box: box.middle):
        first = rows[-1][0] if rows else None
        if first and box.middle - first.middle < _SAME_ROW * min(box.size, 2 * first.size):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [*map(_cells, rows)]


def _cells(boxes: Row) -> Row:
    cells: Row = []
    for box in sorted(boxes, key=lambda box: box.left):
        after_marker = bool(cells) and re.fullmatch(_MARKER, cells[-1].text)
        if cells and box.left - cells[-1].right < (3 if after_marker else _WIDEST_SPACE) * box.size:
            cells[-1] = _joined([cells[-1], box])
        else:
            cells.append(box)
    return cells


def _joined(row: Row) -> TextBox:
    text, longest = " ".join(box.text for box in row), max(row, key=lambda box: len(box.text))
    return replace(longest, text=text, left=row[0].left, right=row[-1].right, bold=all(box.bold for box in row))


def _is_prose(box: TextBox) -> bool:
    return box.right - box.left > _PROSE_SIZES * box.size


def _regions(rows: list[Row]) -> Iterator[list[Row]]:
    """Recursive XY-cut, at gutters between columns of running text only: a table is read across."""
    edges = sorted({box.left - box.size / 2 for row in rows for box in row if _is_prose(box)})
    for x in edges:
        for start, stop in _uncrossed(rows, x):
            boxes = [box for row in rows[start:stop] for box in row]
            left, right = [box for box in boxes if box.left < x], [box for box in boxes if box.left >= x]
            if _flows(left) and sum(map(_is_prose, right)) >= max(len(right) / 4, 2):
                for part in rows[:start], _rows(left), _rows(right), rows[stop:]:
                    yield from _regions(part)
                return
    if rows:
        yield rows


def _uncrossed(rows: list[Row], x: float) -> Iterator[tuple[int, int]]:
    """The runs of neighbouring rows that have no text at `x`."""
    start = 0
    for index, row in enumerate(rows):
        if any(box.left < x < box.right for box in row):
            yield start, index
            start = index + 1
        elif index > start and _is_apart(rows[index - 1], row):
            yield start, index
            start = index
    yield start, len(rows)


def _is_apart(above: Row, below: Row) -> bool:
    return below[0].middle - above[0].middle > _SECTION_GAP * min(above[0].size, below[0].size)


def _flows(boxes: list[TextBox]) -> bool:
    """Whether these are wrapped lines, which go on in mid-sentence, and not the entries of a table."""
    wrapped = [box for box in boxes if _is_prose(box) and box.text[0].isalpha() and not box.text[0].isupper()]
    return len(wrapped) >= max(len(boxes) / 5, 2)


def _blocks(rows: list[Row], body: TextBox) -> Iterator[str]:
    lines: list[TextBox] = []
    while rows:
        count, columns = _table_at(rows)
        if count:
            yield from _paragraphs(lines, body)
            yield markdown.table([_spread(row, columns) for row in rows[:count]])
        lines = [] if count else [*lines, _joined(rows[0])]
        rows = rows[count or 1 :]
    yield from _paragraphs(lines, body)


def _overlaps(box: TextBox, span: Span) -> bool:
    return box.left < span[1] and span[0] < box.right


def _table_at(rows: list[Row]) -> tuple[int, list[Span]]:
    """How many of the first rows are a table, and its columns. A row of one cell counts only between others."""
    found: tuple[int, list[Span]] = 0, []
    columns = [(cell.left, cell.right) for cell in rows[0]]
    for count, (above, row) in enumerate(pairwise(rows) if len(columns) > 1 else (), 2):
        touched = [[span for span in columns if _overlaps(cell, span)] for cell in row]
        used = [span for spans in touched for span in spans]
        if _is_apart(above, row) or max(map(len, touched)) > 1 or len(set(used)) < max(len(used), min(len(row), 2)):
            break
        widened = [
            (min([cell.left, *(span[0] for span in spans)]), max([cell.right, *(span[1] for span in spans)]))
            for cell, spans in zip(row, touched, strict=True)
        ]
        columns = sorted({*columns} - {*used} | {*widened})
        if len(row) > 1:
            found = count, columns
    return found


def _spread(row: Row, columns: list[Span]) -> list[str]:
    places = [next(span for span in columns if span[0] <= cell.left and cell.right <= span[1]) for cell in row]
    placed = [*zip(row, places, strict=True)]
    return [markdown.escaped(" ".join(cell.text for cell, place in placed if place == span)) for span in columns]


def _heading_level(line: TextBox, body: TextBox) -> int:
    if len(line.text) > _LONGEST_HEADING or sum(map(str.isalpha, line.text)) < 2 or _AMOUNT.search(line.text):
        return 0
    larger = line.size / body.size
    return 1 if larger >= 1.5 else 2 if larger >= 1.25 else 3 * (line.bold and not body.bold and larger > 0.95)


def _paragraphs(lines: list[TextBox], body: TextBox) -> Iterator[str]:
    """A wrapped line stays a line of its own, which Markdown joins to the one before."""
    if not lines:
        return
    pitch = median([below.middle - above.middle for above, below in pairwise(lines)] or [0])
    margin = max(line.right for line in lines)
    paragraphs = [[lines[0]]]
    for above, line in pairwise(lines):
        is_full = _is_prose(above) and margin - above.right < 0.3 * (margin - above.left)
        is_near = line.middle - above.middle < min(1.25 * pitch, 2.6 * line.size)
        hangs = re.match(f"{_MARKER} ", above.text)
        is_new = re.match(f"{_MARKER} ", line.text) or (line.left > above.left + line.size and not hangs)
        is_alike = line.bold == above.bold and 0.75 < line.size / above.size < 1.33
        if is_full and is_near and is_alike and not is_new:
            paragraphs[-1].append(line)
        else:
            paragraphs.append([line])
    for is_list, group in groupby((_written(each, body) for each in paragraphs), lambda text: text.startswith("- ")):
        yield ("\n" if is_list else "\n\n").join(group)


def _written(paragraph: list[TextBox], body: TextBox) -> str:
    whole = _joined(paragraph)
    if level := _heading_level(whole, body):
        return f"{'#' * level} {markdown.escaped(whole.text)}"
    first, bullets = re.subn(rf"^(?:{_BULLET} |[\u2022\u25cf])", "", paragraph[0].text)
    return "- " * bullets + "\n".join(map(markdown.escaped, [first, *(line.text for line in paragraph[1:])]))
