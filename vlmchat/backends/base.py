"""A back end: what it can run, its memory needs, and how it builds and loads an engine."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from vlmchat.backends import memory
from vlmchat.backends.runner import Runner
from vlmchat.events import Report
from vlmchat.families.base import Family
from vlmchat.models.catalogue import Shape
from vlmchat.request import ModelOptions, ResolvedModel, Weights


class Backend(ABC):
    """A runtime. Only `build` and `load` may import it: the other methods also run in the host process."""

    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]]
    """The kinds of device it runs on: `cpu`, `cuda`, `mps`."""
    beams: ClassVar[bool] = False
    exposes_logits: ClassVar[bool] = True
    """Whether its runners can step, which schemas and log probabilities need."""
    auto_weights: ClassVar[tuple[Weights, ...]] = ("full",)
    """What `auto` may stand for, the most exact first. The first that fits the machine is taken."""
    offloads: ClassVar[bool] = False
    """Whether it leaves in RAM those quantized weights that the card cannot hold. `memory_needs` leaves none there."""
    auto_needs_check: ClassVar[bool] = False
    """Whether `auto` takes it only after `build --check`, so that it says nothing about a model yet to be fetched."""
    parameters_per_core: ClassVar[float] = 100e6
    """Beyond this, a CPU takes too long over a picture for a conversation."""

    @abstractmethod
    def unavailable(self, device: str) -> str | None:
        """Why it cannot run on this device of this machine, with the remedy; `None` when it can."""

    @abstractmethod
    def unsupported(self, family: Family) -> str | None:
        """Why it cannot run this model, judged from its JSON files; `None` when it can."""

    def declines(self, family: Family, device: str, options: ModelOptions) -> str | None:
        """Why `auto` should pass over it for a model that it supports, with the remedy. Naming it still takes it."""
        return None

    def record_check(self, family: Family, target: ResolvedModel, passed: bool) -> None:  # noqa: B027 - few care
        """Hear how `vlmchat build --check` came out."""

    def settle_weights(self, family: Family, device: str, weights: Weights) -> Weights:
        """The precision to run, where memory is ample. Raises `InputError` for one that it does not offer."""
        return self.auto_weights[0] if weights == "auto" else weights

    def memory_needs(self, shape: Shape, device: str, weights: Weights, cards: int = 1) -> memory.Needs:
        """What a model of this shape takes at its peak, for the fit check."""
        return memory.estimate(shape, device, memory.weight_bytes(shape, device, weights), cards)

    def runs_own_code(self, family: Family) -> bool:
        """Whether it would run Python that comes with the model, which `load` refuses without consent."""
        return False

    def engine_key(self, family: Family, target: ResolvedModel) -> dict[str, str] | None:
        """What invalidates an engine besides the target (recipe, runtime, processor); `None` if it builds none."""
        return None

    def build(self, family: Family, target: ResolvedModel, folder: Path, report: Report) -> None:
        """Write the engine into `folder`, which is renamed afterwards. It may hold what a failed build left."""
        raise NotImplementedError

    @abstractmethod
    def load(self, family: Family, target: ResolvedModel, engine: Path | None) -> Runner:
        """Raises `DamagedEngineError` when building again would help."""
