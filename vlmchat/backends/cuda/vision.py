"""The vision encoder of every family with a spec: a ViT and its projectors, for tiles of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from vlmchat.backends.cuda import pixels
from vlmchat.backends.cuda.device import upload
from vlmchat.backends.cuda.loader import Loader
from vlmchat.backends.cuda.matrix import Matrix
from vlmchat.backends.cuda.weights import Heads, NormWeights
from vlmchat.families.spec import Activation, Affine, Floats, Linear, Merge, Norm, Patches, Pool, Step, VisionSpec

_Stage = Matrix | NormWeights | Merge | Pool | tuple[Tensor, Tensor] | Activation


@dataclass(frozen=True, eq=False)
class Geometry:
    """The arrays of `Patches` on the device."""

    size: tuple[int, int]
    patches: Patches
    position_embedding: Tensor | None
    rotary: Tensor | None
    windows: tuple[Tensor, Tensor] | None
    """Each window's patches, and each patch's index among those."""


class Vision:
    def __init__(self, spec: VisionSpec, normalisation: Floats, loader: Loader) -> None:
        def stage(step: Step) -> _Stage:
            if isinstance(step, Affine):
                return loader.tensor(f"{step.module}.weight"), loader.tensor(f"{step.module}.bias")
            if isinstance(step, Linear):
                return loader.matrix(step)
            return loader.norm(step) if isinstance(step, Norm) else step

        self._spec = spec
        self._ops = loader.ops.for_encoder()
        self._scale, self._shift = upload(normalisation, loader.ops.device)
        self._embedding = loader.matrix(spec.patch_embedding)
        self._table = loader.tensor(spec.position_table).view(-1, spec.width) if spec.position_table else None
        self._class_token = loader.tensor(spec.class_token).view(1, -1) if spec.class_token else None
        if self._class_token is not None and self._table is not None:
            self._class_token += self._table[0]
        self._lead = int(self._class_token is not None)
        self._first_norm = loader.norm(spec.first_norm) if spec.first_norm else None
        self._layers = [(loader.attention(block.attention), loader.mlp(block.mlp)) for block in spec.blocks]
        self._projector = [stage(step) for step in spec.projector]
        self._taps = [(index, [stage(step) for step in steps]) for index, steps in spec.taps]

    def geometry(self, size: tuple[int, int], patches: Patches) -> Geometry:
        device, embedding, rotary, windows = self._ops.device, None, None, None
        if self._table is not None and patches.table_rows is not None and patches.table_weights is not None:
            terms = zip(upload(patches.table_rows, device), upload(patches.table_weights, device), strict=True)
            embedding = self._table.new_zeros(patches.table_rows.shape[1], self._spec.width, dtype=torch.float32)
            for rows, weights in terms:
                embedding.addcmul_(self._table[rows], weights[:, None])
            embedding = embedding.to(self._ops.dtype)
        if patches.angles is not None:
            angles = pad(upload(patches.angles, device), (0, 0, self._lead, 0))
            rotary = torch.stack([angles.cos(), angles.sin()], 1)
        if patches.windows is not None:
            windows = upload(patches.windows, device), upload(patches.window_places(), device)
        return Geometry(size, patches, embedding, rotary, windows)

    def __call__(self, levels: Tensor, geometry: Geometry) -> Tensor:
        """From `[tiles, height, width, 3]` to the features `[1 + taps, tiles, tokens, hidden]`."""
        ops, tiles, x = self._ops, len(levels), self._embed(levels, geometry)
        rotary = None if geometry.rotary is None else geometry.rotary.repeat(tiles, 1, 1)

        def attend(windowed: bool, qkv: Tensor, heads: Heads) -> Tensor:
            q, k, v = ops.rope(qkv, heads, rotary)
            if windowed and geometry.windows:
                return _in_windows(
                    [part.view(tiles, -1, heads.queries, heads.size) for part in (q, k, v)], *geometry.windows
                )
            return ops.attend_tiles(q, k, v, heads, tiles)

        def project(stages: Sequence[_Stage]) -> Tensor:
            patches = x.unflatten(0, (tiles, -1))[:, self._lead :].flatten(0, 1)
            return self._project(patches, stages).unflatten(0, (tiles, -1))

        tapped: dict[int, Tensor] = {}
        for index, (block, (attention, mlp)) in enumerate(zip(self._spec.blocks, self._layers, strict=True)):
            attention(ops, x, partial(attend, block.attention.windowed))
            mlp(ops, x)
            tapped |= {k: project(tap) for k, (source, tap) in enumerate(self._taps) if source == index}
        return torch.stack([project(self._projector), *(tapped[k] for k in sorted(tapped))])

    def _embed(self, levels: Tensor, geometry: Geometry) -> Tensor:
        normalised = torch.empty_like(levels, dtype=self._ops.dtype)
        values = pixels.cut(torch.addcmul(self._shift, levels, self._scale, out=normalised), geometry.patches)
        x = self._ops.linear(values.flatten(0, 1), self._embedding).unflatten(0, (len(levels), -1))
        if geometry.position_embedding is not None:
            x += geometry.position_embedding
        if self._class_token is not None:
            x = torch.cat([self._class_token.expand(len(x), 1, -1), x], 1)
        return self._ops.norm(x.flatten(0, 1), self._first_norm) if self._first_norm else x.flatten(0, 1)

    def _project(self, x: Tensor, stages: Sequence[_Stage]) -> Tensor:
        for stage in stages:
            match stage:
                case Matrix():
                    x = self._ops.linear(x, stage)
                case NormWeights():
                    x = self._ops.norm(x, stage)
                case Merge():
                    x = x.view(len(x) // stage.rows, -1)
                case Pool():
                    x = x.unflatten(0, (-1, stage.rows)).mean(1)
                case (gain, bias):
                    x = torch.addcmul(bias, x, gain)
                case str():
                    x = self._ops.activate(x, stage)
        return x


def _in_windows(qkv: Sequence[Tensor], windows: Tensor, indices: Tensor) -> Tensor:
    """Each of `qkv` is `[tiles, patches, heads, size]`."""
    tiles, _, heads, size = qkv[0].shape
    q, k, v = (part[:, windows].flatten(0, 1).transpose(1, 2) for part in qkv)  # [windows, heads, patches, size]
    mixed = scaled_dot_product_attention(q, k, v, (windows >= 0).repeat(tiles, 1)[:, None, None])
    return mixed.transpose(1, 2).reshape(tiles, -1, heads * size)[:, indices].flatten(0, 1)
