"""Picture encoding: tiles of one size go through `Vision` together, whichever pictures they are of."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from vlmchat.backends.cuda import pixels
from vlmchat.backends.cuda.budget import VISION_VALUES
from vlmchat.backends.cuda.device import Graph, upload
from vlmchat.backends.cuda.loader import Loader
from vlmchat.backends.cuda.pixels import Tile
from vlmchat.backends.cuda.vision import Geometry, Vision
from vlmchat.families.base import SpecFamily
from vlmchat.families.prompt import Slot

_GRAPHED_VALUES = 1 << 21
"""A lone tile with up to so many patches times width takes longer to launch than to run."""


class _GraphedTile:
    def __init__(self, vision: Vision, levels: Tensor, geometry: Geometry) -> None:
        self.geometry = geometry
        self._vision = vision
        self._levels = torch.empty_like(levels)
        self._features: Tensor | None = None
        self._graph = Graph(levels.device)

    def _run(self) -> None:
        features = self._vision(self._levels, self.geometry)
        self._features = features if self._features is None else self._features.copy_(features)

    def __call__(self, levels: Tensor) -> Tensor:
        self._levels.copy_(levels)
        self._graph(self._run)
        assert self._features is not None
        return self._features.clone()


class Encoder:
    def __init__(self, family: SpecFamily, loader: Loader) -> None:
        self._family = family
        self._ops = loader.ops
        self._vision = Vision(family.vision, family.normalisation, loader)
        self._geometry: Geometry | None = None
        """Of the last size of tile. Most families have only one."""
        self._graphed: _GraphedTile | None = None
        """For the first small size that came alone twice running."""

    def _values(self, tile: Tile) -> int:
        return tile.view.size[0] * tile.view.size[1] // tile.patches.side**2 * self._family.vision.width

    def preprocess(self, slot: Slot) -> list[Tile]:
        return pixels.tiles_of(self._family, self._ops, slot)

    def encode(self, tiles: Sequence[Tile]) -> list[Tensor]:
        """Each tile's features `[1 + taps, tokens, hidden]`."""
        features: list[Tensor] = []
        made: dict[int, Tensor] = {}
        for _, run in groupby(tiles, lambda tile: (tile.view.size, tile.is_pair)):
            alike = list(run)
            count = max(VISION_VALUES // self._values(alike[0]), 1)
            for start in range(0, len(alike), count):
                levels = torch.stack(
                    [pixels.levels(self._ops, tile.view, made) for tile in alike[start : start + count]]
                )
                if alike[0].is_pair:
                    levels = levels.unflatten(3, (3, 2)).transpose(3, 4).contiguous()
                features += self._run(levels, alike[0]).unbind(1)
        return features

    def _run(self, levels: Tensor, tile: Tile) -> Tensor:
        size, alone = tile.view.size, len(levels) == 1 and levels.dtype == torch.uint8 and not tile.is_pair
        if self._geometry is None or self._geometry.size != size:
            self._geometry = self._vision.geometry(size, tile.patches)
        elif alone and self._graphed is None and self._values(tile) <= _GRAPHED_VALUES:
            self._graphed = _GraphedTile(self._vision, levels, self._geometry)
        if alone and self._graphed and self._graphed.geometry.size == size:
            return self._graphed(levels)
        return self._vision(levels, self._geometry)

    def join(self, slot: Slot, parts: Sequence[Tensor]) -> Tensor:
        features = torch.cat(list(parts), 1)
        if arranged := self._family.arrange(slot.layout):
            order, extra = arranged
            rows = features.new_zeros(len(features), *extra.shape)
            rows[0] = upload(extra, self._ops.device)
            features = torch.cat([features, rows], 1)[:, upload(order, self._ops.device)]
        return features
