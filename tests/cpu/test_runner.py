"""The same question gets the same answer. `tests/contract` compares the same engines with transformers."""

import os
import shutil
import subprocess
import sys
import time
from functools import cache

import gguf
import numpy as np
import psutil
import pytest

from tests.contract.runners import build, target_of
from tests.drawing import as_picture, sign
from tests.families.interpreter import Interpreter
from tests.tiny import tiny_folder
from tests.tiny.converted import write_converted
from vlmchat.backends.cpu import BACKEND, compiler, library
from vlmchat.backends.cpu.runner import CpuRunner
from vlmchat.backends.cpu.weights import read
from vlmchat.engine.check import compare, trace, traces
from vlmchat.engine.loop import EngineLoop
from vlmchat.errors import DamagedEngineError, InputError
from vlmchat.families import open_family
from vlmchat.families.quantization import Quantization, quantize
from vlmchat.families.tensors import Tensor
from vlmchat.request import Request, Sampling, Turn

PICTURE = as_picture(sign("ONE", (160, 96)))
WORDS = "what is this red cat and what is the blue one "


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return cache(lambda name, weights: build(tiny_folder(name), "cpu", tmp_path_factory.mktemp("engine"), weights)[1])


def asking(text, *pictures):
    return Request((Turn.of("user", text, pictures),), sampling=Sampling(6, 0.0))


@pytest.mark.parametrize(
    ("name", "weights"),
    [("qwen3_vl", "4bit"), ("gemma3", "8bit"), ("smolvlm", "full"), ("qwen3_5_moe", "8bit"), ("gemma4", "8bit")],
)
def test_logits_have_the_same_bits_cold_cached_chunked_batched_and_drafted(engine, name, weights):
    plain, busy = (EngineLoop(CpuRunner(*engine(name, weights), threads)) for threads in (1, 3))
    plain.runner.draft_tokens, busy.runner.step_tokens = lambda sequences: 0, 37
    request = asking(WORDS * 15, PICTURE)
    said = plain.runner.family.text.encode(request.turns[0].text)
    forced = [*said[:9], *said[3:14], *said[:2]]  # each jump makes a draft wrong
    wanted = trace(plain, request, forced).logits
    np.testing.assert_array_equal(trace(busy, request, forced).logits, wanted)
    np.testing.assert_array_equal(trace(busy, request, forced).logits, wanted)
    others = [asking(WORDS * 14 + "a cat", PICTURE), asking("a cat")]
    together = traces(busy, [others[0], request, others[1], request], [forced] * 4)
    np.testing.assert_array_equal([together[1].logits, together[3].logits], [wanted, wanted])
    np.testing.assert_array_equal(together[0].logits, trace(plain, others[0], forced).logits)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe"])
def test_fewer_bits_follow_the_full_weights(engine, name):
    full, eight, four = (EngineLoop(BACKEND.load(*engine(name, weights))) for weights in ("full", "8bit", "4bit"))
    wanted = trace(full, asking(WORDS))
    eight, four = (compare([wanted], [trace(each, asking(WORDS), wanted.tokens)]).mean_kl for each in (eight, four))
    assert 0 < eight < 0.02 and eight < four < 1


def features(runner, picture=PICTURE):
    (slot,) = runner.prompt(asking("what", picture)).slots
    return runner.join(slot, runner.encode(runner.preprocess(slot)))


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "llava", "internvl", "gemma3", "gemma4"])
def test_the_encoder_in_8_bits_follows_the_full_one_and_has_the_same_bits_each_time(engine, name):
    wanted, one, three = (
        features(BACKEND.load(*engine(name, "full"))),
        *(CpuRunner(*engine(name, "8bit"), threads) for threads in (1, 3)),
    )
    features(three, as_picture(sign("TWO", (96, 200))))
    np.testing.assert_array_equal([features(three), features(three)], [got := features(one)] * 2)
    assert 0 < np.linalg.norm(got - wanted) < 0.05 * np.linalg.norm(wanted)


def test_only_a_wide_encoder_gets_4_bits(engine, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vlmchat.backends.cpu.weights._WIDE_ENCODER", 1)
        wide = build(tiny_folder("qwen3_vl"), "cpu", tmp_path, "4bit")[1]
    for (*_, folder), wanted in (wide, "Q4_0"), (engine("qwen3_vl", "4bit"), "Q8_ROTATED"):
        assert {
            each.format.name for parts in read(folder / "vision").values() for each in parts if each.format.quantized
        } == {wanted}
    got, wanted = (features(BACKEND.load(*each)) for each in (wide, engine("qwen3_vl", "full")))
    assert np.linalg.norm(got - wanted) < 0.4 * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
def test_a_gguf_model_keeps_its_types_even_where_neighbours_differ(kind, tmp_path):
    family = open_family(write_converted("qwen3_5", tmp_path / "model", gguf.GGMLQuantizationType[kind]))
    keys = family.decoder.attentions[0].qkv.modules[1]
    other = quantize(family.checkpoint.tensor(f"{keys}.weight"), Quantization(5, 32, 16))
    family.checkpoint.add(keys, Tensor(other.q.shape, other.__getitem__, other.quantization))
    target, request = target_of(tmp_path, "cpu", weights="8bit"), asking(WORDS)
    BACKEND.build(family, target, tmp_path, lambda event: None)
    assert {each.format.name for parts in read(tmp_path / "decoder").values() for each in parts} == {
        kind,
        "Q5_0",
        "F32",
    }
    (got, *_) = trace(EngineLoop(BACKEND.load(family, target, tmp_path)), request).logits
    wanted = Interpreter(family).logits(family.prompt(request, "cpu"))[-1]
    assert np.linalg.norm(got - wanted) < 0.06 * np.linalg.norm(wanted)  # the activations have 8 bits


def test_a_fork_shares_whole_pages_and_copies_what_it_writes(engine):
    runner = BACKEND.load(*engine("smolvlm", "full"))
    state = runner.new_state()
    assert state.reserve(300)
    state.length = 300
    fork = state.fork(200)
    assert fork.reserve(201)
    assert [a is b for a, b in zip(state.pages, fork.pages, strict=False)] == [True, False]
    state.trim(100)
    assert state.reserve(101) and state.pages[0] is not fork.pages[0]


def test_other_states_must_go_before_the_weights_do(engine, monkeypatch):
    runner = BACKEND.load(*engine("smolvlm", "full"))
    first, second = runner.new_state(), runner.new_state()
    assert first.reserve(1)
    monkeypatch.setattr("vlmchat.machine.free_ram_bytes", lambda: first.pages[0].nbytes + 1 if first.pages else 10**9)
    assert first.reserve(129) and not second.reserve(1)
    first.close()
    assert second.reserve(1)


def test_threads_sleep_when_idle_and_end_with_their_pool():
    before = {thread.id for thread in psutil.Process().threads()}
    pool = library.Pool(library.load(library.chosen_variant()), 3)
    own = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    assert len(own) == 2
    while any(thread.status() != psutil.STATUS_SLEEPING for thread in own):
        time.sleep(0.01)
    del pool
    while any(thread.is_running() for thread in own):
        time.sleep(0.01)


def test_a_variant_that_the_processor_lacks_is_refused(engine, monkeypatch):
    built = engine("smolvlm", "full")
    monkeypatch.setenv(library.VARIANT_VARIABLE, "mmx")
    with pytest.raises(InputError, match="plain"):
        BACKEND.load(*built)


@pytest.mark.parametrize("file", ["vision.data", "decoder.data", "decoder.json"])
def test_a_cut_short_engine_asks_for_a_rebuild(engine, tmp_path, file):
    family, target, folder = engine("smolvlm", "full")
    copy = shutil.copytree(folder, tmp_path / "engine")
    (copy / file).write_bytes((folder / file).read_bytes()[:-9])
    with pytest.raises(DamagedEngineError, match="Build it again"):
        BACKEND.load(family, target, copy)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["native", "x86-64-v3"])
def test_the_kernels_under_address_sanitizer(tmp_path, processor):
    if not shutil.which("gcc") or compiler.HOST != "linux-x86_64":
        pytest.skip("needs gcc on x86-64")
    flags = [*compiler.FLAGS, "-O1", f"-march={processor}", "-fsanitize=address"]
    subprocess.run(["gcc", *flags, *compiler.sources("plain"), "-lm", "-o", tmp_path / "kernels.so"], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "VLMCHAT_TEST_KERNELS": tmp_path / "kernels.so",
    }
    command = [sys.executable, "-m", "pytest", "-xqs", "tests/cpu/test_kernels.py", "tests/cpu/test_encoder_kernels.py"]
    subprocess.run(command, env=os.environ | settings, check=True)
