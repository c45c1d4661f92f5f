"""The order of a typed message's words and pictures."""

import re
from itertools import count, dropwhile

from vlmchat.request import Part, Picture, Turn
from vlmchat.text import one_line

Layout = list[str | list[Picture]]
"""A message's words, and in the place of each path its pictures."""


class Places:
    """Labels such as `[a.png]`, which hold the places of a message's pictures while its words are edited."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}

    def written(self, turn: Turn) -> str:
        """Its words, with labels unless all pictures come first."""
        if turn.parts[: len(turn.pictures)] == turn.pictures:
            return turn.text
        return " ".join(self._label(part, turn.text) if isinstance(part, Picture) else str(part) for part in turn.parts)

    def _label(self, picture: Picture, words: str) -> str:
        labels = (f"[{one_line(picture.name) or 'picture'}{f' {number}' * (number > 1)}]" for number in count(1))
        free = (label for label in labels if label not in words)
        return next(label for label in free if self._hashes.setdefault(label, picture.sha256) == picture.sha256)

    def split(self, typed: str, attached: tuple[Picture, ...]) -> list[str | Picture]:
        """A label is only words once its picture is no longer attached."""
        held = {label: each for label, sha256 in self._hashes.items() for each in attached if each.sha256 == sha256}
        pieces = re.split(f"({'|'.join(map(re.escape, held))})", typed) if held else [typed]
        return [held.get(piece, piece) for piece in pieces]


def turn_of(layout: Layout, attached: tuple[Picture, ...]) -> Turn:
    """Pictures come first, unless words stand between them, as in `Before: a.png After: b.png`."""
    pieces = [piece.strip() if isinstance(piece, str) else piece for piece in layout]
    parts: list[Part] = [part for piece in pieces if piece for part in ([piece] if isinstance(piece, str) else piece)]
    after_first = dropwhile(lambda part: isinstance(part, str), parts)
    if all(isinstance(part, str) for part in dropwhile(lambda part: isinstance(part, Picture), after_first)):
        words = [piece.strip(" \t") for piece in layout if isinstance(piece, str)]
        return Turn.of("user", " ".join(filter(None, words)).strip(), attached)
    return Turn("user", (*(picture for picture in attached if picture not in parts), *parts))
