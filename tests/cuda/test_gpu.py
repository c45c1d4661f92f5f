"""What only a GPU can show: kernels and graphs inside whole models, real memory limits, and the way from `ask`."""

import gc
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cuda.running import ON_GPU, asking, built, distance, loaded, logits, tokens
from tests.drawing import sign
from tests.tiny import FEATURED, TUNED, tiny_folder
from vlmchat.errors import VlmchatError
from vlmchat.models import engines
from vlmchat.request import Turn

torch = pytest.importorskip("torch")
pytestmark = ON_GPU


def assert_agrees_with_the_cpu(loop, folder, engine):
    cpu = loaded(folder, engine)
    for request in (
        asking(),
        asking("GO", size=(90, 300), detail="high", before=(*asking().turns, Turn.of("assistant", "a sign"))),
    ):
        assert distance(logits(loop, request), logits(cpu, request)) < 0.06  # bfloat16 against float32


@pytest.mark.parametrize("weights", ["full", "8bit", "4bit"])
@pytest.mark.parametrize("name", TUNED + FEATURED)
def test_every_family_agrees_with_the_cpu(name, weights, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("vlmchat.backends.cuda.quantize_model._LARGE_TOWER", {8: 0, 4: 0})
    folder = shutil.copytree(tiny_folder(name), tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if name.endswith(
        "_moe"
    ):  # rounding tips a near tie between experts, so all are used; test_kernels.py has the choice
        text = config["text_config"]
        text["num_experts_per_tok"] = text.get("num_experts") or text["num_local_experts"]
        (folder / "config.json").write_text(json.dumps(config))
    assert_agrees_with_the_cpu(built(folder, tmp_path, "cuda", weights), folder, tmp_path)


@pytest.mark.parametrize(("capability", "compiler"), [((8, 6), "gcc"), ((9, 0), "no-such-compiler"), ((7, 5), "gcc")])
def test_the_paths_of_lesser_machines_agree_with_the_cpu(capability, compiler, tmp_path, monkeypatch):
    from vlmchat.backends.cuda import ops

    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(ops, "_capability", lambda device: capability)
    loop = built(tiny_folder("qwen3_vl"), tmp_path, "cuda", "8bit")
    assert getattr(loop.runner.ops, "overlap", None) is (False if capability == (8, 6) else None)
    assert loop.runner.ops.dtype == (torch.float16 if capability == (7, 5) else torch.bfloat16)
    assert_agrees_with_the_cpu(loop, tiny_folder("qwen3_vl"), tmp_path)


def test_a_model_that_overflows_float16_keeps_bfloat16_on_an_old_card(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmchat.backends.cuda.ops._capability", lambda device: (7, 5))
    loop = built(tiny_folder("gemma3"), tmp_path, "cuda")
    assert loop.runner.ops.dtype == torch.bfloat16
    assert_agrees_with_the_cpu(loop, tiny_folder("gemma3"), tmp_path)


def test_garbage_that_holds_a_graph_does_not_break_a_capture():
    from vlmchat.backends.cuda.device import Graph

    count = torch.zeros(1, device="cuda")
    old, new = [Graph(count.device)], Graph(count.device)
    old[0](count.neg_)

    def work():
        if torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            assert len([[] for _ in range(100 * gc.get_threshold()[0])])  # enough to start a collection
        count.add_(1)

    new(work)
    new(work)
    assert count.item() == 2 and gc.isenabled()


@pytest.fixture
def allow():
    """Limits this process to what it holds now and so many bytes more."""

    def limit(more_bytes):
        gc.collect()
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + more_bytes) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_too_little_memory_shows_at_load_with_numbers(tmp_path, allow):
    built(tiny_folder("llava"), tmp_path, "cuda").close()
    allow(0)
    with pytest.raises(VlmchatError, match=r"needs about \d.*can have \d.*--weights 8bit"):
        loaded(tiny_folder("llava"), tmp_path, "cuda")


def test_running_out_of_memory_costs_one_answer(tmp_path, monkeypatch):
    loop = built(tiny_folder("llava"), tmp_path, "cuda")
    expected = tokens(loop, asking())
    with monkeypatch.context() as patch:
        patch.setattr(
            loop.runner.ops, "attend_spans", lambda *_, **__: torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
        )
        with pytest.raises(VlmchatError, match="too little memory for this request"):
            tokens(loop, asking("GO"))
    assert tokens(loop, asking()) == expected


def test_ask_builds_answers_and_later_compiles_nothing(tmp_path, home, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    sign("STOP").save(picture := tmp_path / "sign.png")

    def ask(question):
        flags = ["-m", tiny_folder("qwen3_vl"), "--temperature", "0", "--max-tokens", "9", "--json"]
        command = [sys.executable, "-m", "vlmchat", "ask", *flags, picture, question]
        result = subprocess.run(command, env=os.environ, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + "".join(log.read_text() for log in home.glob("logs/*"))
        return json.loads(result.stdout), sorted(home.glob("kernels/**/*.cubin"))

    answer, kernels = ask("What is it?")
    assert (answer["backend"], answer["usage"]["completion_tokens"]) == ("cuda", 9)
    assert answer["text"] and kernels
    (engine,) = engines.installed()
    assert all(kernel.is_relative_to(engines.kernel_cache(engine.key)) for kernel in kernels)
    assert ask("And what is on the sign near the red barn?")[1] == kernels


def test_bench_gives_the_share_of_the_cards_memory_rate():
    command = [sys.executable, "-m", "vlmchat", "bench", "-m", tiny_folder("llava"), "--rounds", "1", "--json"]
    figures = json.loads(subprocess.check_output(command))
    assert figures["backend"] == "cuda" and 0 < figures["tokens_per_s"] < figures["memory_limit_tokens_per_s"]
