"""Whatever the logits, the chosen tokens spell JSON that follows the schema."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from tests.tiny import tiny_folder, write_tiny
from vlmchat.backends.sampling import Logits, Sampler
from vlmchat.engine.constraint import Constraints
from vlmchat.engine.digits import MOST_DIGITS
from vlmchat.families import open_family
from vlmchat.request import Sampling

WORD = {"type": "string", "maxLength": 6}
RECEIPT = {
    "type": "object",
    "properties": {
        "shop": WORD,
        "date": {"type": "string", "format": "date"},
        "total": {"type": ["integer", "null"], "minimum": 0, "maximum": 999},
        "paid": {"enum": ["cash", "card"]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
    },
    "required": ["shop", "date", "total", "paid", "items"],
    "$defs": {"item": {"type": "object", "properties": {"name": WORD}, "required": ["name"]}},
}


def chooser(constraint, **sampling):
    sampler = Sampler(Sampling(**sampling), None)

    def choose(values):
        sampler.accept(constraint.choose(sampler.sample(values), Logits(values), sampler))
        return sampler.tokens[-1]

    return choose


@cache
def opened(name):
    family = open_family(tiny_folder(name))
    return family, Constraints(family)


@pytest.mark.parametrize("name", ["smolvlm", "llava", "qwen3_vl"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_random_logits_give_valid_json_without_invented_fields(name, temperature):
    family, constraints = opened(name)
    for seed in range(8):
        choose = chooser(constraints.of(RECEIPT, reasoning=False, think=False), temperature=temperature, seed=seed)
        random, ids = np.random.default_rng(seed), []
        while (token := choose(random.normal(size=640).astype(np.float32))) not in family.end_tokens:
            ids.append(token)
            assert len(ids) < 500
        data = json.loads(family.text.decode(ids))
        jsonschema.validate(data, RECEIPT)
        assert data.keys() == RECEIPT["properties"].keys()


def spelt(name, schema, wanted):
    """The answer of a model that wants to write this, and then sevens for ever."""
    family, constraints = opened(name)
    choose, ids = chooser(constraint := constraints.of(schema, reasoning=False, think=False), temperature=0), []
    for wish in map(family.text.tokenizer.token_to_id, wanted.ljust(80, "7")):
        if (token := choose(np.eye(640, dtype=np.float32)[wish])) in family.end_tokens:
            break
        ids.append(token)
    return family.text.decode(ids), bool(constraint.notices)


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"type": "integer"}, "-1"),
        ({"type": ["number", "null"]}, "0.0"),
        ({"type": "number", "minimum": 0, "maximum": 100}, "12."),
        ({}, "1"),
    ],
)
def test_a_number_cannot_run_on(name, schema, start):
    for whole, opening, closing in [(schema, "", ""), ({"type": "array", "items": schema, "maxItems": 1}, "[", "]")]:
        sevens = "7" * (MOST_DIGITS - sum(map(str.isdigit, start)))
        assert spelt(name, whole, opening + start) == (opening + start + sevens + closing, True)


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"type": "string"}, f'"{"1" * 40}"'),
        ({"type": "string", "minLength": 40}, f'"{"1" * 40}"'),
        ({"type": "string", "pattern": "^[0-9]+$"}, f'"{"1" * 40}"'),
        ({"type": "string", "pattern": "^[0-9A-Z]{40}$"}, f'"{"1" * 40}"'),
        ({"type": "array", "items": {"type": "integer"}}, f"[{'1' * MOST_DIGITS}]"),
    ],
)
def test_digits_in_a_string_and_numbers_that_end_are_left_alone(schema, answer):
    assert spelt("smolvlm", schema, answer) == (answer, False)


def test_reasoning_is_free_and_the_answer_after_it_is_not(tmp_path):
    family = open_family(write_tiny("smolvlm", tmp_path))
    family.text.tokenizer.add_tokens(["<think>", "</think>"])
    choose = chooser(Constraints(family).of({"const": 7}, reasoning=False, think=True))
    wanted = family.text.tokenizer.encode("<think>hm</think>no").ids
    chosen = [choose(np.eye(640, dtype=np.float32)[token]) for token in wanted]
    assert family.text.decode(chosen) == "<think>hm</think>7" and chosen[-1] in family.end_tokens
