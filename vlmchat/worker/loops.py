"""Noticing an answer that goes round in circles, as those of small models often do."""

from collections.abc import Sequence

_RECENT, _RUN, _EVERY = 256, 8, 16
_MOST_DIFFERENT = 80
"""Runs among the recent tokens. So a loop is noticed if it is at most this long, and has come three times."""


def is_looping(tokens: Sequence[int]) -> bool:
    """Ask after each token. Only every few are looked at."""
    if len(tokens) < _RECENT or len(tokens) % _EVERY:
        return False
    recent = tokens[-_RECENT:]
    return len({tuple(recent[end - _RUN : end]) for end in range(_RUN, _RECENT + 1)}) <= _MOST_DIFFERENT
