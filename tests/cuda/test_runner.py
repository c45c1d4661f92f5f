"""The runner's own behaviour. `tests/contract` compares every family with transformers."""

import json
from contextlib import closing

import numpy as np
import pytest

from tests.cuda.running import DEVICES, Checked, asking, built, distance, loaded, logits, target, tokens
from tests.tiny import tiny_folder
from vlmchat.backends.cuda import BACKEND
from vlmchat.backends.cuda.support import without_kernels
from vlmchat.backends.runner import Chunk
from vlmchat.engine.generation import Generation
from vlmchat.engine.loop import EngineLoop
from vlmchat.errors import DamagedEngineError, VlmchatError
from vlmchat.families import open_family
from vlmchat.request import Sampling, Turn

torch = pytest.importorskip("torch")

from vlmchat.backends.cuda.engine_files import EngineFiles  # noqa: E402
from vlmchat.backends.cuda.runner import CudaRunner  # noqa: E402

SAMPLINGS = {
    "greedy": {"temperature": 0.0},
    "greedy with a penalty": {"temperature": 0.0, "repetition_penalty": 1.5},
    "top-k": {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": 0.5},
    "full": {"temperature": 1.5, "top_p": 0.7},
    "bias": {"temperature": 1.0, "top_k": 9, "logit_bias": ((300, 4.0),)},
}


def small(device, name="qwen3_vl", context_tokens=512):
    folder = tiny_folder(name)
    return EngineLoop(CudaRunner(open_family(folder), target(folder, device), EngineFiles(folder), context_tokens))


@pytest.fixture(params=DEVICES)
def loop(request):
    with closing(small(request.param)) as loop:
        yield loop


def assert_same(loop, actual, expected):
    assert distance(actual, expected) < (1e-4 if loop.runner.target.device == "cpu" else 0.05)


def every_other_token(loop):
    return np.arange(loop.runner.family.decoder.vocabulary) % 2 == 0


def text(loop, length):
    return loop.runner.family.with_positions(300 + np.arange(length) * 7 % 50, ())


def fed(loop, state, prompt, stop, scored=1):
    """The logits after the state has caught up with so many of the prompt's tokens."""
    (found,) = loop.runner.step([Chunk(state, prompt, prompt.ids[state.length : stop].tolist(), scored)])
    return [each.values() for each in found]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", SAMPLINGS)
def test_the_device_draws_what_the_host_would(loop, name, masked):
    sampling, allowed = Sampling(10, seed=3, **SAMPLINGS[name]), every_other_token(loop) if masked else None
    run = loop.run(Checked(loop, asking(), sampling, allowed))
    assert len(run.tokens) == 10 and (not masked or allowed[run.tokens].all())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_running_ahead_launches_each_step_once_and_changes_nothing(name, device, monkeypatch):
    loop = small(device, name)
    launched, launch = [], loop.runner.steps.launch
    monkeypatch.setattr(loop.runner.steps, "launch", lambda rows: launched.append(rows[0].token) or launch(rows))
    monkeypatch.setattr(loop.runner, "draft_tokens", lambda sequences: 0)
    run = loop.run(Checked(loop, asking(), Sampling(70, temperature=1.0, top_k=50, seed=0)))
    assert launched == [run.tokens[0]] + [-1] * 68
    assert_same(loop, run.logits, logits(small(device, name), asking(), run.tokens))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_many_clients_in_memory_for_half_each_get_their_own_logits(name, device):
    loop = small(device, name)
    runner, random, count = loop.runner, np.random.default_rng(0), loop.runner.max_sequences
    runner.cache.pages.most_blocks = max(count, 8)  # each needs two pages or three

    def client(index):
        request = asking(f"{index % 5}", "a" + " cat" * int(random.integers(20, 60)))
        sampling = Sampling(int(random.integers(5, 25)), seed=index, **[*SAMPLINGS.values()][index % len(SAMPLINGS)])
        allowed = every_other_token(loop) if index % 3 == 0 else None
        return Checked(loop, request, sampling, allowed, 3 if index % 4 == 1 else None)

    loop.run(*(clients := [client(index) for index in range(count)]))
    alone = small(device, name)
    for index, run in enumerate(clients):
        assert len(run.tokens) == (4 if index % 4 == 1 else run.sampling.limit)
        assert_same(loop, run.logits, logits(alone, run.request, run.tokens))
    pages, states = runner.cache.pages, runner.cache.states
    assert len(pages) <= pages.most_blocks
    loop.close()
    assert pages.used == states.used == 0


def test_a_fork_shares_whole_pages_and_neither_side_sees_the_other(loop):
    runner, prompt, other = loop.runner, text(loop, 150), text(loop, 150)
    other.ids[70:] += 1
    expected, expected_other = (fed(loop, runner.new_state(), each, 150) for each in (prompt, other))
    before, parent = runner.cache.pages.used, runner.new_state()
    fed(loop, parent, prompt, 140)
    child = parent.fork(130)
    assert runner.cache.pages.used == before + 4
    parent.trim(70)  # into a shared page
    assert_same(loop, fed(loop, parent, other, 150), expected_other)
    assert_same(loop, fed(loop, child, prompt, 150), expected)
    parent.close(), child.close()
    assert runner.cache.pages.used == before


def test_a_long_draft_is_verified_and_a_short_one_declined(loop):
    runner, whole, prompt = loop.runner, text(loop, 68), text(loop, 60)
    expected, state = fed(loop, runner.new_state(), whole, 68, scored=8), runner.new_state()
    fed(loop, state, prompt, 60)
    for stop, length in (62, 61), (68, 68):
        start, drafted = state.length, whole.ids[state.length : stop].tolist()
        (found,) = runner.step([Chunk(state, prompt, drafted, len(drafted))])
        assert state.length == length
        assert_same(loop, [each.values() for each in found], expected[start - 60 : length - 60])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_prompt_in_chunks_shorter_than_its_pictures_gives_the_same_logits(name, device, monkeypatch):
    request = asking("GO", before=(*asking().turns, Turn.of("assistant", "a sign")))
    whole, loop = logits(small(device, name), request), small(device, name)
    loop.runner.step_tokens = 11
    monkeypatch.setattr("vlmchat.backends.cuda.layers.MLP_VALUES", 1)
    assert_same(loop, logits(loop, request), whole)


def test_an_answer_may_fill_the_context(loop):
    run = Generation(text(loop, loop.runner.context_tokens - 4), Sampling(4, temperature=1.0))
    assert len(loop.run(run).tokens) == 4


def test_the_context_is_what_fits_the_card(monkeypatch):
    from vlmchat.backends.cuda import budget, runner

    full = small("cpu", context_tokens=32768).runner
    monkeypatch.setattr(runner, "_SHORTEST_CONTEXT", 128)
    page_bytes, working = (
        sum(cache[0].nbytes for index, cache in full.cache.layers.items() if index >= 0),
        budget.working_bytes(full.family, full.target),
    )
    monkeypatch.setattr(runner, "free_bytes", lambda device: working + 4 * page_bytes)
    loop = small("cpu", context_tokens=32768)
    assert loop.runner.context_tokens == 192 < full.context_tokens and len(tokens(loop, asking())) == 8


def test_a_damaged_engine_asks_for_a_build_and_a_newer_one_is_refused(tmp_path):
    built(tiny_folder("llava"), tmp_path, weights="8bit")
    next(tmp_path.glob("*q_proj.safetensors")).write_bytes(b"torn")
    with pytest.raises(DamagedEngineError, match="q_proj"):
        loaded(tiny_folder("llava"), tmp_path)
    (tmp_path / "engine.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(VlmchatError, match="newer vlmchat") as refusal:
        loaded(tiny_folder("llava"), tmp_path)
    assert not isinstance(refusal.value, DamagedEngineError)


def test_it_is_never_offered_for_the_cpu():
    assert "cpu" not in BACKEND.devices
    assert "NVIDIA GPU" in BACKEND.unavailable("cpu")


def test_a_missing_compiler_or_an_old_card_is_named(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler" in without_kernels((8, 6))
    assert "Ampere" in without_kernels((7, 5))
