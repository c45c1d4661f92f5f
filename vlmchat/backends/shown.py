"""What holds for a request on its way to any model, local or remote."""

import json
from dataclasses import replace

from vlmchat.request import Request

LEGIBLE_SCALE = 0.75
"""Print that is reduced below this may lose its smallest letters."""


def as_shown(request: Request) -> Request:
    """With the schema after the question, and without the lone surrogates that tokenizers refuse."""

    def whole(text: str) -> str:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    texts = [turn.text for turn in request.turns]
    if request.schema is not None:
        schema = json.dumps(request.schema, ensure_ascii=False)
        texts[-1] = f"{texts[-1]}\n\nAnswer in JSON that follows this schema: {schema}".lstrip()
    turns = tuple(replace(turn, text=whole(text)) for turn, text in zip(request.turns, texts, strict=True))
    return replace(request, turns=turns, system=whole(request.system))
