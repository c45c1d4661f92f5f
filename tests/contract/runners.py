"""An engine loop over each back end's runner for a checkpoint, on the CPU, built through the back end itself."""

import tempfile
from importlib import import_module
from pathlib import Path

from tests.tiny import FEATURED, NATIVE, STAGED, TUNED
from vlmchat.engine.generation import Generation
from vlmchat.engine.loop import EngineLoop
from vlmchat.families import open_family
from vlmchat.request import ResolvedModel

PORTED = ("internvl2", "internvl2_internlm", "phi3_v")
CELLS = [
    *((name, backend) for name in TUNED for backend in ("onnx", "cuda")),
    *((name, "cuda") for name in FEATURED),
    *((name, "cpu") for name in TUNED + FEATURED),
    *((name, "transformers") for name in TUNED + FEATURED + STAGED + NATIVE if name not in PORTED),
]
"""The tiny checkpoints, with each back end that runs them."""
REAL = {"smolvlm": ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")}
"""The published weights that `test_real_weights.py` runs. The first is in the default run."""


def target_of(folder, backend, device="cpu", weights="full", **settings):
    return ResolvedModel(folder.name, str(folder), "tiny", backend, device, weights, **settings)


def build(folder, backend_name, under, weights="full"):
    """The arguments of the back end's `load`."""
    backend, family = import_module(f"vlmchat.backends.{backend_name}").BACKEND, open_family(folder)
    assert backend.unsupported(family) is None
    target, engine = target_of(folder, backend_name, weights=weights), None
    if backend.engine_key(family, target) is not None:
        engine = Path(tempfile.mkdtemp(dir=under))
        backend.build(family, target, engine, lambda event: None)
    return backend, (family, target, engine)


def load(folder, backend_name, under, weights="full"):
    backend, arguments = build(folder, backend_name, under, weights)
    return EngineLoop(backend.load(*arguments))


class Watched(Generation):
    """Keeps its events, and cancels itself once `until` is true of it."""

    def __init__(self, loop, request, until=lambda generation: False):
        super().__init__(loop.runner.prompt(request), request.sampling)
        self.events, self._until = [], until

    def report(self, event):
        self.events.append(event)
        self._look()

    def add(self, token):
        going = super().add(token)
        self._look()
        return going

    def _look(self):
        if self._until(self):
            self.cancelled.set()


def generate(loop, request, until=lambda generation: False):
    return loop.run(Watched(loop, request, until))
