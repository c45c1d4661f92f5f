"""Noticing when a model answers about a new picture by copying what it said about an old one."""

from collections.abc import Sequence

from vlmchat.request import Turn

SAME_CHARACTERS = 120
"""Stock openings and short answers are rightly the same for different pictures."""
NOTICE = (
    "This repeats an earlier answer, so it may be about an earlier picture. Small models do that."
    " Ask in a new chat (ctrl+n)."
)


def repeats(turns: Sequence[Turn]) -> bool:
    """Whether the last answer does so."""
    *before, question, answer = turns
    opening = answer.text.strip()[:SAME_CHARACTERS]
    is_new = set(question.pictures) - {picture for turn in before for picture in turn.pictures}
    earlier = (turn.text.strip() for turn in before if turn.role == "assistant")
    return bool(is_new) and len(opening) == SAME_CHARACTERS and any(text.startswith(opening) for text in earlier)
