"""The first run and the Models screen, against a stand-in hub."""

from dataclasses import replace

import pytest

from tests.hub import stall
from tests.tiny import tiny_folder
from tests.tui.driving import running
from vlmchat import machine, settings
from vlmchat.backends import registry
from vlmchat.backends.trtllm import setup
from vlmchat.chat import trtllm_check
from vlmchat.chat.defaults import default_choice
from vlmchat.chat.service import ChatService
from vlmchat.errors import UntrustedCodeError, VlmchatError
from vlmchat.events import Notice, Progress, Ready
from vlmchat.models import catalogue, engines, store
from vlmchat.provision import fit
from vlmchat.request import ModelOptions

pytestmark = pytest.mark.usefixtures("laptop")


@pytest.fixture
def empty_machine(scripted_unbuilt, hub, monkeypatch):
    monkeypatch.delenv("VLMCHAT_MODEL")
    hub.publish("acme/small", tiny_folder("smolvlm"))
    hub.publish("acme/middling", tiny_folder("llava"))
    return scripted_unbuilt


async def test_one_key_accepts_the_recommendation_and_a_waiting_question_is_answered(empty_machine, hub):
    empty_machine.set(hold="build")
    async with running("one.png") as user:
        await user.sees("enter Download middling · 1.0 GB · best for this machine", "Small, and often wrong")
        assert hub.requests == []
        await user.press("enter")
        await user.sees("Writing the scripted engine", "2/3")
        await user.type("Ready yet?\n")
        await user.sees("Waiting for the model")
        empty_machine.set(hold=None)
        await user.sees("You asked about 1 picture: Ready yet?", "middling · scripted · cpu")
    assert default_choice().model == "middling"


async def test_the_starter_points_to_a_better_model_which_arrives_while_chatting(empty_machine, hub):
    async with running(size=(100, 30)) as user:
        await user.sees("f5 Download smolvlm-256m")
        await user.press("f5")
        await user.sees("middling is better, and fits")

        hub.fail(".safetensors", stall(1000))
        await user.press("f2")
        await user.sees("in use", "recommended", "too big")
        await user.press("down", "enter")
        await user.sees("downloading")
        await user.press("escape")
        await user.ask("Meanwhile?")
        assert empty_machine.seen()[-1]["model"] == "smolvlm-256m"

        await user.press("f2")
        await user.sees("downloading")
        await user.press("down", "c")
        await user.sees("cancelled")
        hub.release.set()
        empty_machine.set(fail={"build": "error"})
        await user.press("d")
        await user.sees("The scripted build failed.", "tries again")
        await user.press("l")
        await user.sees("scripted build output")
        empty_machine.set(fail={})
        await user.press("escape", "enter")
        await user.sees("middling · scripted")
        await user.ask("And now?")
        assert empty_machine.seen()[-1]["model"] == "middling" and "is better" not in user.screen
    assert settings.load().model == "middling"


async def test_a_failed_download_returns_the_question(empty_machine, hub):
    async with running(size=(100, 40), choice=ModelOptions("acme/none"), model_named=True) as user:
        await user.type("Anyone?\n")
        await user.until(lambda: user.app.query("Note.error") and user.prompt.text == "Anyone?")
        await user.sees("Download acme/none", "failed")
    assert settings.load().model == ""


async def test_a_folder_is_added_and_its_engine_and_its_listing_are_removed(scripted):
    async with running() as user:
        await user.press("f2")
        await user.sees("On disk")
        await user.press("a")
        await user.type("./nowhere\n")
        await user.sees("There is no folder ./nowhere.")
        await user.press("a")
        await user.type(f"{scripted.folder}\n")
        await user.until(lambda: store.installed() and not user.app.session.jobs.running)

        await user.sees("x Remove")
        await user.press("x")
        await user.sees("Only the scripted 8bit engine")
        await user.press("down", "enter")
        await user.until(lambda: not engines.installed() and "8bit engine" not in user.screen)
        await user.press("x")
        await user.sees("its folder stays")
        await user.press("left", "enter")
        await user.until(lambda: not store.installed())
        await user.press("escape")
        await user.sees("First it needs a model")
    assert (scripted.folder / "config.json").exists()


@pytest.fixture
def loads(monkeypatch):
    """Each choice that the app tries to load. `refuse` gives the error for one, if any; no worker starts."""

    class Loads(list):
        def refuse(self, choice):
            return None

    async def load(_, choice):
        tried.append(choice)
        if error := tried.refuse(choice):
            raise error
        yield Ready(choice.model, choice.backend, "cuda", "full", 1000, 0)

    tried = Loads()
    monkeypatch.setattr(ChatService, "load", load)
    return tried


async def test_a_model_that_is_too_big_needs_consent(loads):
    async with running() as user:
        await user.press("f2")
        await user.sees("recommended")
        await user.press("down")
        await user.sees("and there is 16 GB", "Gated")
        await user.press("enter")
        await user.sees("Too big for this machine")
        await user.press("left", "enter")
        await user.loaded()
    assert [(choice.model, choice.force) for choice in loads] == [("giant", True)]


async def test_a_checkpoints_own_code_runs_only_with_consent_for_that_model(loads):
    loads.refuse = lambda choice: None if choice.trust_remote_code else UntrustedCodeError("It has Python of its own.")
    async with running(choice=ModelOptions(str(tiny_folder("smolvlm")))) as user:
        await user.sees("Run this model's own code?")
        await user.type("yes y\n")
        await user.until(lambda: user.app.screen is user.chat_screen)
        assert len(loads) == 1
        await user.press("enter")
        await user.sees("Run this model's own code?")
        await user.press("left", "enter")
        await user.loaded()
        assert not user.app.session.choice_for("acme/other").trust_remote_code
    assert [choice.trust_remote_code for choice in loads] == [False, False, True]


async def test_cuda_is_offered_when_tensorrt_llm_fails(loads, monkeypatch):
    loads.refuse = lambda choice: VlmchatError("The engine build failed.") if choice.backend == "trtllm" else None
    monkeypatch.setattr(registry, "runtimes", lambda: [("trtllm", "cuda"), ("cuda", "cuda")])
    async with running(choice=ModelOptions(str(tiny_folder("smolvlm")), "trtllm")) as user:
        await user.sees("TensorRT-LLM failed", "The engine build failed.")
        await user.press("left", "enter")
        await user.sees("tiny-smolvlm · cuda")
    assert settings.load().backend == "cuda"


@pytest.mark.parametrize("agrees", [True, False])
async def test_tensorrt_llm_is_set_up_and_checked_and_weights_are_chosen_from_the_models_screen(monkeypatch, agrees):
    def prove(model, report, found):
        found(f"{model} was checked.")
        if not agrees:
            raise VlmchatError("The engine does not agree.")

    def install(report):
        report(Progress("build", "Installing", 1, 4))
        report(Notice("Set-up has run."))

    room = replace(fit.Room.here(), gpus=(machine.Gpu(0, "Card", 24 * 10**9, 24 * 10**9, (8, 9), "580"),))
    monkeypatch.setattr(fit.Room, "here", lambda: room)
    monkeypatch.setattr(setup, "obstacle", lambda: None)
    monkeypatch.setattr(setup, "install", install)
    monkeypatch.setattr(trtllm_check, "prove", prove)
    async with running() as user:
        await user.press("f2")
        await user.sees("Card, 24 GB", "t set up TensorRT-LLM")
        await user.press("w")
        await user.sees("unquantized")
        await user.press("down", "enter")
        await user.sees("weights full", "with full weights")
        await user.press("t")
        await user.sees("Set up TensorRT-LLM?")
        await user.press("left", "enter", "escape")
        await user.sees("Set-up has run.", "qwen3-vl-2b was checked.", *["its check failed"] * (not agrees))


async def test_a_model_that_only_transformers_runs_names_the_torch_extra(monkeypatch):
    monkeypatch.setenv("VLMCHAT_BACKENDS", "tests.scripted,transformers")
    monkeypatch.setattr(type(registry.backend("transformers")), "unavailable", lambda *_: "Run `pip install it`.")
    entries = *catalogue.entries(), replace(catalogue.find("charts"), name="exotic", backends=("transformers",))
    monkeypatch.setattr(catalogue, "entries", lambda: entries)
    async with running() as user:
        await user.press("f2")
        await user.sees("exotic 2.0 GB needs the torch extra")
        await user.press("end")
        await user.sees("Needs the torch extra: Run `pip install it`.")


async def test_the_title_says_where_pictures_go(loads):
    async with running(choice=ModelOptions("served", "remote", url="example.test:8000")) as user:
        await user.sees("pictures go to example.test:8000")
