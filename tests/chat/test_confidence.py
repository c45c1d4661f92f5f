import json
import math

import pytest

from vlmchat.chat.schema import assess
from vlmchat.events import TokenLogprob


def confidence(*pieces):
    """A piece is a token that is certain, or its text, its probability and those of its alternatives."""
    tokens = []
    for piece in pieces:
        text, chance, *others = (piece, 1) if isinstance(piece, str) else piece
        top = tuple((each, math.log(odds)) for each, odds in [(text, chance), *others])
        tokens.append(TokenLogprob(text, math.log(chance), top))
    return assess({}, "".join(token.token for token in tokens).strip(), tokens).get("confidence")


def test_a_field_is_as_likely_as_its_own_tokens_whatever_the_json_around_it_costs():
    shop = [(' {"', 0.01), ("shop", 0.1), ('":', 0.1), (' "', 0.1), ("A", 0.5), ('\\"b: {', 0.5), ('",', 0.8)]
    total = [(' "total":', 0.1), (" 1", 0.9), (".5", 0.5), ("}", 0.5)]
    assert confidence(*shop, *total) == {"shop": 0.2, "total": 0.225}


def test_alternatives_count_when_they_would_give_the_same_value():
    ending = ("}", 0.2, (",", 0.5), ("\n", 0.1), ("0", 0.2))
    assert confidence('{"n":', (" 7", 0.25, ("7", 0.25), (" 1", 0.5)), ending) == {"n": 0.4}


def test_a_list_is_as_sure_as_its_least_sure_value_and_every_byte_of_a_character_counts():
    items = ['{"items": [{"name": "', ("", 0.5), ("猫", 0.5), '"}, {"name": "', ("b", 0.9), '"}], "none":']
    assert confidence(*items, (" []", 0.7), ', "null":', (" null", 0.6), "}") == {
        "items": 0.25,
        "none": 0.7,
        "null": 0.6,
    }
    assert confidence(("7", 0.5)) == {"data": 0.5}


def test_a_number_that_ran_on_is_marked_and_not_trusted():
    text = f'{{"code": "{"1" * 30}", "id": {2**64}, "total": 9.{"0" * 23}, "items": [{{"n": {"7" * 24}}}]}}'
    assert assess({}, text, [TokenLogprob(text, 0)]) == {
        "confidence": {"code": 1, "id": 1, "total": 0, "items": 0},
        "marks": ["total at 24 digits", "items at 24 digits"],
    }


def test_tokens_that_do_not_spell_the_answer_give_no_confidence():
    assert assess({}, '{"a": 1}', []) == assess({}, '{"a": 1}', [TokenLogprob("other", 0)]) == {}


@pytest.mark.parametrize(
    ("answer", "marks"),
    [
        ({"shop": "abc", "code": "ab", "items": [{"price": 5}]}, None),
        ({"shop": "abcd", "items": [{"price": None}]}, ["shop at maxLength"]),
        (
            {"items": [{"price": 0}, {"price": 9.5}]},
            ["items at maxItems", "items[0].price at minimum", "items[1].price at maximum"],
        ),
    ],
)
def test_values_at_a_bound_are_marked(answer, marks):
    price = {"anyOf": [{"type": "number", "minimum": 0, "maximum": 9.5}, {"type": "null"}]}
    fields = {
        "shop": {"maxLength": 4},
        "code": {"minLength": 2, "maxLength": 2},
        "items": {"maxItems": 2, "items": {"$ref": "#/$defs/item"}},
    }
    schema = {"properties": fields, "$defs": {"item": {"properties": {"price": price}}}}
    assert assess(schema, json.dumps(answer), []).get("marks") == marks
