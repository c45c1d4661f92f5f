"""From the hub to an answer, through the real command, service and workers."""

import asyncio
import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from tests.drawing import sign
from tests.scripted.fixtures import stop_workers, vlmchat
from tests.tiny import tiny_folder, write_tiny
from tests.tiny.weights import edit_json
from tests.trtllm import machine
from tests.trtllm.chats import CAT, about, target_of
from tests.tui.driving import running
from vlmchat import paths, settings
from vlmchat.backends.trtllm import BACKEND
from vlmchat.chat import trtllm_check
from vlmchat.chat.service import ChatService
from vlmchat.cli.main import main
from vlmchat.errors import UntrustedCodeError, VlmchatError
from vlmchat.events import Notice, Text
from vlmchat.families import open_family
from vlmchat.provision import choose
from vlmchat.request import ModelOptions, Sampling

SHORT = Sampling(max_tokens=8, temperature=0)


@pytest.fixture(autouse=True)
def no_workers_left():
    yield
    stop_workers()


async def collect(events):
    return [event async for event in events]


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Text))


@pytest.mark.slow
def test_ask_pulls_builds_and_answers_and_rebuilds_a_stale_engine(bench, hub, tmp_path):
    hub.publish("acme/tiny", tiny_folder("llava"))
    sign("CAT").save(tmp_path / "cat.png")

    def ask():
        flags = "-m acme/tiny --backend trtllm --max-tokens 8 --json"
        result = vlmchat("ask", tmp_path / "cat.png", "What?", *flags.split())
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    first = ask()
    assert (first["backend"], first["finish_reason"], first["usage"]["completion_tokens"]) == ("trtllm", "length", 8)
    bench.gpus("NVIDIA H100")
    hub.requests.clear()
    assert ask()["text"] == first["text"]
    assert len(bench.events("compile")) == 2 and hub.requests == []


async def test_in_the_app_pull_build_stream_cancel_and_follow_up(bench, hub, tmp_path):
    hub.publish("acme/tiny", tiny_folder("llava"))
    sign("CAT").save(tmp_path / "cat.png")
    settings.update(max_tokens=8)
    euro = open_family(tiny_folder("llava")).text.encode("a€")[1:]  # three tokens make this character
    bench.order({"compile": "hang"})
    async with running(
        tmp_path / "cat.png", size=(120, 30), choice=ModelOptions("acme/tiny", "trtllm"), model_named=True
    ) as user:
        await user.type("What is this?\n")
        await user.sees("Compiling the language model")
        bench.order({"say": [*euro, 2]})
        await user.until(lambda: user.turns == ["What is this?", "a€"])

        bench.order({"stall": True})
        bench.forget()
        await user.type("Tell me more.\n")
        await user.until(lambda: bench.events("third token"))
        await user.press("escape")
        await user.until(lambda: bench.events("cancel"))
        bench.order({"say": [*euro, *euro, 2]})
        await user.settled()
        await user.type("And its colour?\n")
        await user.sees("a€ a€")
        assert bench.events("generate")[-1]["rows"] == 16
        assert not bench.events("load", "encode"), "the model and the picture's features are still there"


async def test_consent_is_asked_before_the_weights_are_fetched(bench, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("VLMCHAT_BACKENDS", "trtllm,onnx")
    folder = write_tiny("llava", tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    hub.publish("acme/tiny", folder)
    async with ChatService() as service:
        with pytest.raises(UntrustedCodeError, match="--trust-remote-code"):
            await collect(service.answer(ModelOptions("acme/tiny", "trtllm"), about(CAT)))
    assert "config.json" in hub.fetched() and not any(name.endswith(".safetensors") for name in hub.fetched())
    for allowed in ModelOptions("acme/tiny"), ModelOptions("acme/tiny", "trtllm", trust_remote_code=True):
        choose.require_consent(allowed, open_family(folder))


async def test_cancelling_a_build_ends_its_compiler(bench):
    bench.order({"compile": "hang"})
    async with ChatService() as service:
        building = asyncio.create_task(collect(service.build(ModelOptions(str(tiny_folder("llava")), "trtllm"))))
        await asyncio.to_thread(machine.until, lambda: bench.events("compile") or building.done())
        building.cancel()
        await asyncio.to_thread(machine.until, lambda: machine.gone(bench.events("compile")[0]["pid"]))


async def test_under_auto_a_failure_is_told_and_another_back_end_takes_over(bench, monkeypatch):
    monkeypatch.setenv("VLMCHAT_BACKENDS", "trtllm,onnx")
    BACKEND.record_check(open_family(tiny_folder("llava")), target_of(tiny_folder("llava")), passed=True)
    bench.order({"import": "libmpi.so.40: cannot open shared object file"})
    async with ChatService() as service:
        events = await collect(
            service.answer(ModelOptions(str(tiny_folder("llava"))), replace(about(CAT), sampling=SHORT))
        )
    assert any("OpenMPI is missing" in event.text for event in events if isinstance(event, Notice))
    assert text_of(events)


def test_auto_takes_it_only_after_its_check_and_for_requests_that_it_can_serve(bench, monkeypatch):
    monkeypatch.setenv("VLMCHAT_BACKENDS", "trtllm,onnx")
    folder = tiny_folder("qwen3_vl")
    family, options = open_family(folder), ModelOptions(str(folder))

    def takes(options):
        return choose.decide(options, family).backend == "trtllm"

    assert not takes(options) and takes(replace(options, backend="trtllm"))
    BACKEND.record_check(family, target_of(folder), passed=True)
    assert takes(options)
    assert not takes(options.suited_to(Sampling(seed=1)))
    assert not takes(options.suited_to(SHORT, {"type": "object"}))
    BACKEND.record_check(family, target_of(folder), passed=False)
    assert not takes(options)
    BACKEND.record_check(family, target_of(folder), passed=True)
    bench.gpus("NVIDIA H100")
    assert not takes(options)


@pytest.mark.parametrize("outcome", ["trtllm wins", "onnx wins", "does not agree"])
def test_setup_ends_with_the_check_a_race_and_a_report(bench, monkeypatch, outcome):
    """The reference needs a real GPU, so the check's verdict is given, and so are the times."""
    monkeypatch.setenv("VLMCHAT_BACKENDS", "trtllm,onnx")
    monkeypatch.setattr(trtllm_check, "RIVAL", ("onnx", "cpu"))
    folder = tiny_folder("gemma3")
    family, timed = open_family(folder), trtllm_check._time

    async def check(service, choice, report, found):
        found("The check's figures.")
        BACKEND.record_check(family, target_of(folder), passed="wins" in outcome)
        if "wins" not in outcome:
            raise VlmchatError("The engine does not agree.")

    async def time(service, choice, report):
        if (outcome, choice.backend) == ("trtllm wins", "trtllm"):
            assert await timed(service, choice, report) > 0
        return 1.0 if outcome.startswith(choice.backend) else 2.0

    monkeypatch.setattr(trtllm_check, "_check", check)
    monkeypatch.setattr(trtllm_check, "_time", time)
    result = CliRunner().invoke(main, ["setup", "trtllm", "-m", str(folder)])
    report = (paths.logs_dir() / "setup-trtllm.txt").read_text()
    assert result.exit_code == ("wins" not in outcome) and outcome in result.output
    assert all(part in report for part in (outcome, "The check's figures.", "RTX 6000", "CUDA toolkit"))
    assert (choose.decide(ModelOptions(str(folder)), family).backend == "trtllm") == (outcome == "trtllm wins")
