"""Which back end `auto` takes on which machine, and what it says of the others."""

import shutil
from pathlib import Path

import pytest

from tests.tiny import tiny_folder
from vlmchat import machine
from vlmchat.backends import registry
from vlmchat.errors import InputError, TooBigError
from vlmchat.families import open_family
from vlmchat.models import store
from vlmchat.provision import fit
from vlmchat.provision.failed import FailedBackends
from vlmchat.provision.plan import plan, plan_download
from vlmchat.request import ModelOptions


@pytest.fixture
def settle(monkeypatch):
    """On a pretended machine with so many GPUs, where only the named back ends are installed."""

    def settle(gpus, installed, **choice):
        monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu(0, "H100", 80 << 30, 80 << 30, (9, 0), "580")] * gpus)
        for name in registry.ORDER:
            problem = None if name in installed.split() else f"{name} is not installed."
            monkeypatch.setattr(type(registry.backend(name)), "unavailable", lambda *_, problem=problem: problem)
            monkeypatch.setattr(type(registry.backend(name)), "declines", lambda *_: None)
        model = store.find(str(tiny_folder("llava")))
        made = plan(ModelOptions(model.name, **choice), model)
        return made.target, made.notices

    return settle


@pytest.mark.parametrize(
    ("gpus", "installed", "choice", "expected"),
    [
        (1, "trtllm cuda onnx transformers", {}, "trtllm cuda"),
        (1, "cuda onnx transformers", {}, "cuda cuda"),
        (1, "onnx transformers", {}, "transformers cuda"),
        (0, "trtllm cuda onnx transformers", {}, "onnx cpu"),
        (0, "transformers", {}, "transformers cpu"),
        (1, "cuda onnx transformers", {"device": "cpu"}, "onnx cpu"),
        (1, "cuda onnx transformers", {"backend": "onnx"}, "onnx cpu"),
        (0, "onnx transformers", {"beam_search": True}, "transformers cpu"),
        (0, "onnx", {"beam_search": True}, "onnx cpu"),
        (2, "cuda onnx", {"device": "cuda:1"}, "cuda cuda:1"),
    ],
)
def test_the_order(settle, gpus, installed, choice, expected):
    target, notices = settle(gpus, installed, **choice)
    assert (f"{target.backend} {target.device}", notices) == (expected, ())
    assert target.weights != "auto"


def test_an_unused_gpu_is_explained(settle):
    target, (notice,) = settle(1, "onnx")
    assert target.backend == "onnx" and notice == "The GPU is not used. transformers is not installed."
    problems = {state.backend: state.problem for state in registry.states()}
    assert problems["onnx"] is None and problems["cuda"] == "cuda is not installed."


@pytest.mark.parametrize(
    ("choice", "told"),
    [
        ({"backend": "cuda"}, "cuda is not installed"),
        ({"backend": "onnx", "device": "cuda"}, "It runs on cpu"),
        ({"device": "cuda"}, "(?s)trtllm on cuda: .*cuda on cuda: .*transformers on cuda: "),
        ({"tensor_parallel": 2}, "Only the trtllm back end"),
    ],
)
def test_what_the_user_names_never_falls_back(settle, choice, told):
    with pytest.raises(InputError, match=told):
        settle(0, "onnx", **choice)


def test_a_failed_check_is_remembered_until_it_is_forgotten(settle):
    first, _ = settle(1, "cuda transformers")
    FailedBackends().record(first, "It failed its check.")
    second, (notice,) = settle(1, "cuda transformers")
    assert second.backend == "transformers" and "failed its check" in notice and "--backend cuda" in notice
    assert settle(1, "cuda transformers", backend="cuda")[0] == first
    FailedBackends().forget(first)
    assert settle(1, "cuda transformers") == (first, ())


def test_the_fit_check_before_a_download_judges_the_back_end_that_will_run(settle, monkeypatch, tmp_path):
    first, _ = settle(1, "cuda onnx")
    folder = shutil.copytree(first.folder, tmp_path / first.revision)
    card = machine.Gpu(0, "Small", 10**6, 10**6, (9, 0), "580")
    monkeypatch.setattr(fit.Room, "here", lambda: fit.Room(10**12, 10**11, 10**11, (card,), 8))
    with pytest.raises(TooBigError, match=r"GPU memory.*--device cpu runs it"):
        plan_download(ModelOptions("acme/tiny"), folder).require_fit(print)
    FailedBackends().record(first, "Its build failed here.")
    made = plan_download(ModelOptions("acme/tiny"), folder)
    made.require_fit(print)
    assert (made.target.model, made.target.backend) == ("acme/tiny", "onnx")


def test_a_model_a_little_too_big_for_the_card_stays_on_it_and_the_user_is_told(settle, monkeypatch):
    first, _ = settle(1, "cuda onnx", weights="4bit")
    need = fit.assess(open_family(Path(first.folder)), ("cuda", "cuda"), "4bit").needs
    card = machine.Gpu(0, "Small", *[need.gpu_bytes - need.engine_bytes // 10] * 2, (9, 0), "580")
    monkeypatch.setattr(fit.Room, "here", lambda: fit.Room(10**12, 10**11, 10**11, (card,), 8))
    target, (notice,) = settle(1, "cuda onnx")
    assert target == first and "stay in RAM" in notice


def test_a_schema_or_a_seed_gets_the_same_target_while_the_warm_model_fills_the_card(settle, monkeypatch):
    plain, _ = settle(1, "cuda onnx")
    card = machine.Gpu(0, "H100", 80 << 30, 1000, (9, 0), "580")
    monkeypatch.setattr(fit.Room, "here", lambda: fit.Room(10**12, 10**11, 1000, (card,), 8))
    assert plain.weights == "full" and settle(1, "cuda onnx", seeded=True, needs_logits=True) == (plain, ())
