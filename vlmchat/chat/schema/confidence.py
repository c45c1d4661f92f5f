"""How far each field of an answer can be trusted: its probability under the model, and whether a bound shaped it."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from vlmchat.chat.schema.validation import referred
from vlmchat.engine.digits import MOST_DIGITS, is_longest
from vlmchat.events import TokenLogprob
from vlmchat.request import Request

_ALTERNATIVES = 5
_PIECE = re.compile(r'(?P<key>"(?:\\.|[^"\\])*")\s*:|(?P<leaf>"(?:\\.|[^"\\])*"|\[\s*\]|\{\s*\}|[^\s,\[\]{}]+)|\S')


def with_logprobs(request: Request) -> Request:
    """So that its answer brings the tokens that `assess` needs, if it has a schema."""
    if request.schema is None:
        return request
    return replace(request, sampling=replace(request.sampling, logprobs=_ALTERNATIVES))


def assess(schema: dict[str, Any], text: str, tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    """`confidence` and `marks` for a valid answer, each left out if it is empty.

    A top-level field's confidence is the probability of its value, or of the least likely value inside it.
    It is 0 for a number that ran on.
    """
    ran_on = [name for name, start, end in _leaves(text) if text[start] != '"' and is_longest(text[start:end])]
    marks = [*(f"{name} at {MOST_DIGITS} digits" for name in ran_on), *_at_bounds(schema, schema, json.loads(text), "")]
    found = {
        "confidence": {name: 0.0 if name in ran_on else score for name, score in _confidence(text, tokens).items()},
        "marks": list(dict.fromkeys(marks)),
    }
    return {key: value for key, value in found.items() if value}


def _confidence(text: str, tokens: Sequence[TokenLogprob]) -> dict[str, float]:
    whole = "".join(token.token for token in tokens)
    if (offset := whole.find(text.strip())) < 0:
        return {}
    ends = list(accumulate(len(token.token) for token in tokens))
    scores: dict[str, float] = {}
    for name, start, end in _leaves(text.strip()):
        start, end, quoted = start + offset, end + offset, whole[start + offset] == '"'
        # The token that closes a value is part of it, since the value could have gone on. The opening quote is not.
        first, last = (start + 1, end - 1) if quoted else (start, end)
        begin = bisect_right(ends, first)
        while begin and not tokens[begin - 1].token and ends[begin - 1] == first:
            begin -= 1  # The first bytes of a character add no text.
        chosen = tokens[begin : bisect_left(ends, last + 1) + 1]
        probability = math.prod(_probability(token, quoted) for token in chosen)
        scores[name] = min(scores.get(name, 1.0), float(f"{probability:.3g}"))
    return scores


def _leaves(text: str) -> Iterator[tuple[str, int, int]]:
    """Where each plain value stands, with its top-level field. An answer that is no object has one, called `data`."""
    depth, name = 0, "data"
    for piece in _PIECE.finditer(text):
        if piece["key"] and depth == 1:
            name = json.loads(piece["key"])
        elif piece["leaf"]:
            yield name, *piece.span()
        elif not piece["key"]:
            depth += (piece[0] in "[{") - (piece[0] in "]}")


def _probability(token: TokenLogprob, quoted: bool) -> float:
    """With that of the alternatives that would give the same value, and differ only in the JSON around it."""

    def content(text: str) -> tuple[str, bool]:
        inside, *beyond = re.split('"' if quoted else r"[,\]}\n]", text, maxsplit=1)
        return inside if quoted else inside.strip(), bool(beyond)

    same = [
        logprob for text, logprob in token.top if text and text != token.token and content(text) == content(token.token)
    ]
    return min(1.0, sum(map(math.exp, [token.logprob, *same])))


def _at_bounds(root: dict[str, Any], schema: object, value: object, path: str) -> Iterator[str]:
    """Such as `shop at maxLength`. The grammar stops a value there, whatever the model had in mind."""
    if not isinstance(schema, dict):
        return
    if isinstance(value, str | list):
        size, bounds = len(value), ("maxLength", "minLength") if isinstance(value, str) else ("maxItems", "minItems")
        reached = size > 0 and schema.get(bounds[0]) == size != schema.get(bounds[1])
        yield from [f"{path or 'data'} at {bounds[0]}"] * reached
    elif isinstance(value, int | float) and not isinstance(value, bool):
        reached_bounds = [bound for bound in ("minimum", "maximum") if schema.get(bound) == value]
        yield from (f"{path or 'data'} at {bound}" for bound in reached_bounds if len(reached_bounds) == 1)
    if isinstance(value, dict):
        for name, each in value.items():
            part = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
            yield from _at_bounds(root, part, each, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        first = schema.get("prefixItems", ())
        for index, each in enumerate(value):
            part = first[index] if index < len(first) else schema.get("items")
            yield from _at_bounds(root, part, each, f"{path or 'data'}[{index}]")
    for part in [
        referred(root, schema),
        *(each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())),
    ]:
        yield from _at_bounds(root, part, value, path)
