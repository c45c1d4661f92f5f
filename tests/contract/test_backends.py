"""Every back end gives transformers' logits and greedy answer for each family that it runs, whatever it has cached."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.contract.conversations import ANSWER_TOKENS, CONVERSATIONS, QUESTION, blotches, chat, conversations_of
from tests.contract.runners import CELLS, generate, load, target_of
from tests.contract.truth import truth
from tests.tiny import STAGED, tiny_folder
from vlmchat.backends.transformers import BACKEND
from vlmchat.engine.check import trace, traces
from vlmchat.engine.loop import EngineLoop
from vlmchat.families import open_family
from vlmchat.request import Sampling, Turn

TOLERANCE = 2e-3
"""On logits that spread over about 15."""
NOT_REWOUND = (*STAGED, "gemma4", "qwen3_5", "qwen3_5_moe", "lfm2_vl", "mllama")


@cache
def reference(name, request):
    return truth(name).answer(request)


def expected(name, title):
    return reference(name, CONVERSATIONS[title])


@pytest.fixture(scope="module", params=CELLS, ids="-".join)
def cell(request, tmp_path_factory):
    name, backend = request.param
    loop = load(tiny_folder(name), backend, tmp_path_factory.mktemp("engine"))
    yield name, loop
    loop.close()


def assert_follows(loop, request, answer, title=""):
    got = trace(loop, request)
    np.testing.assert_allclose(got.logits, answer.logits, rtol=0, atol=TOLERANCE, err_msg=title)
    assert got.tokens == answer.tokens


def test_conversations_one_after_another(cell):
    name, loop = cell
    for title, request in conversations_of(name).items():
        assert_follows(loop, request, expected(name, title), title)
    # Otherwise a back end that kept the wrong picture would pass.
    assert (
        np.abs(expected(name, "one picture").logits[0] - expected(name, "another picture").logits[0]).max()
        > 10 * TOLERANCE
    )


def test_its_own_choice_of_tokens_is_the_greedy_answer(cell):
    name, loop = cell
    assert generate(loop, CONVERSATIONS["one picture"]).tokens == expected(name, "one picture").tokens


def test_conversations_all_at_once(cell):
    name, loop = cell
    conversations = conversations_of(name)
    for title, got in zip(conversations, traces(loop, list(conversations.values())), strict=True):
        np.testing.assert_allclose(got.logits, expected(name, title).logits, rtol=0, atol=TOLERANCE, err_msg=title)


def test_a_follow_up_pays_only_for_what_is_new(cell):
    name, loop = cell
    (slot,) = generate(loop, CONVERSATIONS["one picture"]).prompt.slots
    # Pix2Struct draws each question onto the picture, so only the same question finds anything.
    follow_up = generate(loop, CONVERSATIONS["one picture" if name == "pix2struct" else "follow-up"])
    rewinds = name not in NOT_REWOUND or loop.runner.target.backend != "transformers"
    assert follow_up.cached_tokens > slot.indices[-1] if rewinds else follow_up.cached_tokens == 0
    assert follow_up.events == []
    other = generate(loop, chat(Turn.of("user", QUESTION.text, (blotches(7, (90, 60)),))))
    assert other.cached_tokens <= other.prompt.slots[0].indices[0] and other.events


def test_a_prefill_ahead_changes_nothing(cell):
    name, loop = cell
    assert generate(loop, chat(Turn.of("user", "", QUESTION.pictures), sampling=Sampling(0))).tokens == []
    assert_follows(loop, CONVERSATIONS["one picture"], expected(name, "one picture"))


def test_a_cancel_in_mid_answer(cell):
    name, loop = cell
    assert len(generate(loop, CONVERSATIONS["one picture"], lambda it: it.tokens).tokens) < ANSWER_TOKENS - 2
    assert_follows(loop, CONVERSATIONS["follow-up"], expected(name, "follow-up"))


def test_a_cancel_while_encoding_the_picture(cell):
    name, loop = cell
    request = chat(Turn.of("user", "what", (blotches(9, (200, 100)),)))
    assert generate(loop, request, lambda it: it.events).tokens == []
    assert_follows(loop, request, reference(name, request))


@pytest.mark.parametrize("backend", ["cpu", "onnx", "cuda"])
def test_phi3_past_its_short_positions(backend, tmp_path):
    request = chat(Turn.of("user", "what", tuple(blotches(seed, (60, 60)) for seed in range(3))))
    loop = load(tiny_folder("phi3_v"), backend, tmp_path)
    assert len(loop.runner.prompt(request)) > 1600
    assert_follows(loop, request, reference("phi3_v", request))


@pytest.mark.parametrize("backend", ["cpu", "onnx", "cuda", "transformers"])
def test_gemma3_with_crops_and_with_a_picture_where_a_prefill_chunk_would_end(backend, tmp_path):
    loop = load(tiny_folder("gemma3"), backend, tmp_path)
    short = chat(Turn.of("user", QUESTION.text, (blotches(4, (601, 300)),)))
    first, *crops = loop.runner.prompt(short).bidirectional
    long = replace(short, system="x" * (2045 - first.start))
    assert len(crops) == 2 and 2048 in loop.runner.prompt(long).bidirectional[0][1:]
    for request in long, short:
        assert_follows(loop, request, reference("gemma3", request))


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "gemma3", *STAGED])
def test_beam_search(name):
    request = chat(QUESTION, sampling=Sampling(ANSWER_TOKENS, 0.0, 0, 1.0, beams=3))
    folder = tiny_folder(name)
    loop = EngineLoop(BACKEND.load(open_family(folder), target_of(folder, "transformers"), None))
    best = reference(name, request).tokens
    # Twice, since a search must leave the cached features as they were.
    assert [generate(loop, request).tokens for _ in range(2)] == [best, best]
