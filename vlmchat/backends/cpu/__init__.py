"""The CPU back end: the vision encoder and the decoder run in C kernels of our own."""

import itertools
from dataclasses import replace
from pathlib import Path

from vlmchat.backends import memory
from vlmchat.backends.base import Backend
from vlmchat.backends.cpu import library
from vlmchat.backends.runner import Runner
from vlmchat.events import Progress, Report
from vlmchat.families.base import Family, SpecFamily
from vlmchat.families.spec import Feature
from vlmchat.models.catalogue import Shape
from vlmchat.request import ResolvedModel, Weights

RECIPE = 3
"""Raise this whenever a change to the engine's files makes built engines wrong or slower."""


class CpuBackend(Backend):
    name = "cpu"
    devices = ("cpu",)
    auto_weights = ("8bit", "4bit")
    parameters_per_core = 300e6

    def unavailable(self, device: str) -> str | None:
        return library.problem()

    def unsupported(self, family: Family) -> str | None:
        return family.unsupported_by(features=tuple(Feature))

    def memory_needs(self, shape: Shape, device: str, weights: Weights, cards: int = 1) -> memory.Needs:
        weight_bytes = memory.weight_bytes(shape, device, weights)
        cache_values = shape.cache_values if weights == "full" else shape.cache_values // 2  # in float16
        shape = replace(shape, tiles=1, cache_values=cache_values)
        return memory.estimate(shape, device, weight_bytes, cards, memory.GB // 4)

    def engine_key(self, family: Family, target: ResolvedModel) -> dict[str, str]:
        # Every variant of the kernels reads the same layout, so an engine can be carried to another machine.
        return {"recipe": str(RECIPE)}

    def build(self, family: Family, target: ResolvedModel, folder: Path, report: Report) -> None:
        from vlmchat.backends.cpu import weights

        assert isinstance(family, SpecFamily)
        kernels = library.load(library.chosen_variant())
        halves = {
            "vision": weights.vision_layers(family.vision, target.weights),
            "decoder": weights.decoder_layers(family.decoder, target.weights),
        }
        steps, total = itertools.count(1), sum(map(len, halves.values()))

        def step_done() -> None:
            report(Progress("build", "Writing the engine", next(steps), total))

        for name, groups in halves.items():
            weights.write(kernels, family.checkpoint, groups, folder / name, step_done)

    def load(self, family: Family, target: ResolvedModel, engine: Path | None) -> Runner:
        from vlmchat.backends.cpu.runner import CpuRunner

        assert isinstance(family, SpecFamily) and engine is not None
        return CpuRunner(family, target, engine)


BACKEND = CpuBackend()
