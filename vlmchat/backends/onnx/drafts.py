"""Guesses how an answer goes on while it repeats something from the chat. A wrong guess costs only time."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from vlmchat.families.prompt import Prompt

_LEAST_MATCH, _LONGEST_MATCH = 3, 6


class Drafts:
    def __init__(self, prompt: Prompt) -> None:
        self._keys: list[int] = prompt.keys.tolist()

    @cached_property
    def _after(self) -> dict[tuple[int, ...], int]:
        """Where each run of tokens last ended. The first token does not wait for this."""
        return {
            tuple(self._keys[end - length : end]): end
            for length in range(_LEAST_MATCH, _LONGEST_MATCH + 1)
            for end in range(length, len(self._keys))
        }

    def after(self, tokens: Sequence[int]) -> list[int]:
        """What followed the longest match of the last tokens. The longer that is, the more tokens are ventured."""
        for length in range(min(_LONGEST_MATCH, len(tokens)), _LEAST_MATCH - 1, -1):
            if end := self._after.get(tuple(tokens[-length:])):
                following = self._keys[end : end + 1 + length - _LEAST_MATCH]
                return list(takewhile(lambda key: key >= 0, following))  # a picture is never said
        return []
