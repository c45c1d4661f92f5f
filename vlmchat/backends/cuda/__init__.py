"""The NVIDIA back end: quantized weights, a paged KV cache, Triton kernels and one CUDA graph a step."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from vlmchat import machine, paths
from vlmchat.backends import memory
from vlmchat.backends.base import Backend
from vlmchat.backends.cuda import budget, startup
from vlmchat.backends.cuda.support import OLDEST, without_kernels
from vlmchat.backends.runner import Runner
from vlmchat.events import Report
from vlmchat.families.base import Family, SpecFamily
from vlmchat.families.spec import Feature
from vlmchat.models import engines
from vlmchat.models.catalogue import Shape
from vlmchat.request import ResolvedModel, Weights

RECIPE = 4
"""Raise this whenever a change to the quantization or to the kernels' settings makes built engines wrong or slower."""


class CudaBackend(Backend):
    name = "cuda"
    devices = ("cuda",)
    auto_weights = ("full", "8bit", "4bit")
    offloads = True

    def unavailable(self, device: str) -> str | None:
        if (card := machine.gpu(device)) is None:
            return f"It needs an NVIDIA GPU, and nvidia-smi lists none as {device}."
        if (torch := find_spec("torch")) is None or torch.origin is None:
            return "PyTorch is not installed. Run `pip install '.[torch]'` in vlmchat's source folder."
        if not any(Path(torch.origin).with_name("lib").glob("*torch_cuda*")):
            return "This PyTorch was built without CUDA. Install a CUDA build of it."
        if card.capability < OLDEST:
            return f"The {card.name} or its driver is too old for it. Use --backend transformers."
        return None

    def unsupported(self, family: Family) -> str | None:
        return family.unsupported_by(features=tuple(Feature))

    def memory_needs(self, shape: Shape, device: str, weights: Weights, cards: int = 1) -> memory.Needs:
        return budget.needs(shape, device, weights)

    def engine_key(self, family: Family, target: ResolvedModel) -> dict[str, str]:
        card = machine.gpu(target.device)
        kernels = f"triton {version('triton')}" if card and not without_kernels(card.capability) else "plain"
        return {"recipe": str(RECIPE), "torch": version("torch"), "kernels": kernels, "card": card.name if card else ""}

    def build(self, family: Family, target: ResolvedModel, folder: Path, report: Report) -> None:
        self._start(family, target)
        from vlmchat.backends.cuda.build import build

        assert isinstance(family, SpecFamily)
        build(family, target, folder, report)

    def load(self, family: Family, target: ResolvedModel, engine: Path | None) -> Runner:
        self._start(family, target)
        with startup.importing():
            from vlmchat.backends.cuda.engine_files import EngineFiles
            from vlmchat.backends.cuda.runner import CudaRunner

        assert isinstance(family, SpecFamily) and engine is not None
        runner: Runner = CudaRunner(family, target, EngineFiles.open(engine))
        return runner

    def _start(self, family: Family, target: ResolvedModel) -> None:
        """Triton's cache holds absolute paths, so it cannot live in an engine's folder, which is renamed and moved."""
        if target.device != "cpu":
            startup.open_card_ahead(target.device)
        if (key := self.engine_key(family, target))["kernels"] != "plain":
            if paths.writable(folder := engines.kernel_cache(key)):
                startup.use_cache(folder)
            startup.hash_triton_ahead()


BACKEND = CudaBackend()
