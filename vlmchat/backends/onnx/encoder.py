"""The vision half of a runner: it runs the vision graph over a picture's tiles."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmchat import machine
from vlmchat.backends.ort.session import Session, open_session
from vlmchat.backends.runner import AnyState, StepRunner
from vlmchat.families.base import SpecFamily
from vlmchat.families.pixels import View
from vlmchat.families.prompt import Slot
from vlmchat.families.spec import Floats, Patches
from vlmchat.request import ResolvedModel

_SECOND_COPY_BYTES = 400 * 2**20
"""A session has a fixed number of threads, so a tile for each core takes a second one, with its own weights."""


def _feeds(patches: Patches, tile: Floats) -> dict[str, NDArray[Any]]:
    feeds: dict[str, NDArray[Any]] = {"values": patches.cut(tile)[None]}
    if patches.table_rows is not None and patches.table_weights is not None:
        feeds |= {"table_rows": patches.table_rows, "table_weights": patches.table_weights[..., None]}
    if patches.angles is not None:
        feeds["angles"] = patches.angles[None]
    if (windows := patches.windows) is not None:
        mask = (windows >= 0).astype(np.int32)
        feeds |= {"windows": windows, "window_mask": mask, "window_places": patches.window_places()}
    return feeds


class EncodingRunner(StepRunner[AnyState, Floats]):
    """While there are tiles enough, each core takes its own, so none waits for another. All cores share a last one."""

    family: SpecFamily

    def __init__(self, family: SpecFamily, target: ResolvedModel, engine: Path) -> None:
        super().__init__(family, target)
        self._graph, threads = engine / "vision.onnx", machine.cores()
        self._all_cores = open_session(self._graph, threads)
        self._inputs = {graph_input.name for graph_input in self._all_cores.get_inputs()}
        self.step_tiles = threads if (engine / "vision.data").stat().st_size <= _SECOND_COPY_BYTES else 1

    @cached_property
    def _one_core(self) -> Session:
        return open_session(self._graph, 1)

    def _run(self, session: Session, view: View) -> Floats:
        feeds = _feeds(self.family.patches(*view.size), self.family.tile(view))
        features: Floats = session.run(None, {name: feeds[name] for name in self._inputs})[0]
        return features

    def preprocess(self, slot: Slot) -> list[View]:
        return self.family.views(slot.picture, slot.layout)

    def encode(self, tiles: Sequence[View]) -> list[Floats]:
        """The features `[1 + taps, tokens, hidden]` of each."""
        if len(tiles) < self.step_tiles or self.step_tiles == 1:
            return [self._run(self._all_cores, tile) for tile in tiles]
        with ThreadPoolExecutor(self.step_tiles) as pool:
            return list(pool.map(partial(self._run, self._one_core), tiles))

    def join(self, slot: Slot, features: Sequence[Floats]) -> Floats:
        return self.family.join(slot.layout, features)
