"""Whatever the logits, the chosen tokens spell JSON that follows the schema."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from tests.tiny import tiny_folder, write_tiny
from vlmchat.chat import schema
from vlmchat.errors import InputError
from vlmchat.events import Done
from vlmchat.families import open_family
from vlmchat.request import Sampling
from vlmchat.worker.constraint import Constraints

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
DONE = Done("stop", 1, 0, 1, 0, 0)


@cache
def opened(name):
    family = open_family(tiny_folder(name))
    return family, Constraints(family)


@pytest.mark.parametrize("name", ["smolvlm", "llava", "qwen3_vl"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_random_logits_give_valid_json_without_invented_fields(name, temperature):
    family, constraints = opened(name)
    for seed in range(8):
        choose = constraints.of(RECEIPT, Sampling(temperature=temperature, seed=seed), reasoning=False, think=False)
        random, ids = np.random.default_rng(seed), []
        while (token := choose(random.normal(size=640).astype(np.float32))) not in family.end_tokens:
            ids.append(token)
            assert len(ids) < 500
        data = json.loads(family.text.decode(ids))
        jsonschema.validate(data, RECEIPT)
        assert data.keys() == RECEIPT["properties"].keys()


def test_reasoning_is_free_and_the_answer_after_it_is_not(tmp_path):
    family = open_family(write_tiny("smolvlm", tmp_path))
    family.text.tokenizer.add_tokens(["<think>", "</think>"])
    choose = Constraints(family).of({"const": 7}, Sampling(), reasoning=False, think=True)
    wanted = family.text.tokenizer.encode("<think>hm</think>no").ids
    chosen = [choose(np.eye(640, dtype=np.float32)[token]) for token in wanted]
    assert family.text.decode(chosen) == "<think>hm</think>7" and chosen[-1] in family.end_tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_is_read_as_windows_saves_it(tmp_path, encoding):
    text = "\n\n" + json.dumps(RECEIPT, indent=2) + "\n\n"
    (tmp_path / "Receipt.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert schema.read(str(tmp_path / "Receipt.JSON")) == RECEIPT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("missing.json", "Cannot read the schema missing.json"),
        ("{'type': 'object'}", "not valid JSON.*line 1 column 2"),
        ("[1]", "not a JSON object"),
        ('{"type": "text"}', r"wrong at \$.type: 'text' is not one of .*'string'"),
        ('{"items": {"type": ["string", "nul"]}}', r"wrong at \$.items.type\[1\]: 'nul' is not one of"),
        ('{"required": "total"}', r"wrong at \$.required: 'total' is not of type 'array'"),
        ('{"total": "number"}', "no schema keyword"),
        ('{"$ref": "#/nowhere"}', "No answer can"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "No answer can"),
    ],
)
def test_a_bad_schema_is_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        schema.read(text)


def test_a_keyword_that_cannot_be_enforced_is_announced_and_checked_afterwards():
    unique = {"type": "array", "uniqueItems": True}
    (notice,) = schema.check(unique)
    assert "uniqueItems" in notice.text
    schema.check_answer(unique, "[1, 2]", DONE)
    with pytest.raises(schema.UnfitAnswerError, match="does not follow"):
        schema.check_answer(unique, "[1, 1]", DONE)


def test_a_reference_to_a_server_is_never_fetched(hub):
    outside = {"$ref": f"{hub.url}/schema.json"}
    with pytest.raises(InputError):
        schema.check(outside)
    with pytest.raises(schema.UnfitAnswerError):
        schema.check_answer(outside, "1", DONE)
    assert hub.requests == []
