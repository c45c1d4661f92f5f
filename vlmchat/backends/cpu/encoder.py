"""The vision encoder of a family's spec, written as programs of ops over one tile's patches."""

from collections.abc import Sequence

import numpy as np

from vlmchat.backends.cpu.layers import Layers, Matrices, columns
from vlmchat.backends.cpu.library import Pool
from vlmchat.backends.cpu.program import Normalizer, Program, Span, zeros
from vlmchat.families.base import SpecFamily
from vlmchat.families.pixels import View
from vlmchat.families.spec import Affine, Attention, Floats, Linear, Merge, Norm, Step
from vlmchat.families.spec import Pool as Mean

_KEPT_PATCHES = 2048
"""The buffers of a larger tile are given back after it."""


class Encoder:
    """All cores share one tile. Without `exact`, attention is in 8 bits."""

    def __init__(self, pool: Pool, family: SpecFamily, matrices: Matrices, *, exact: bool) -> None:
        self._pool, self._family, self._matrices, self._exact = pool, family, matrices, exact
        self._plan: _Plan | None = None

    def encode(self, view: View) -> Floats:
        """The features `[1 + taps, tokens, hidden]`."""
        if self._plan and self._plan.size != view.size:
            self._plan = None
        plan = self._plan or _Plan(self._pool, self._family, self._matrices, view.size, exact=self._exact)
        self._plan = plan if plan.programs[0].rows <= _KEPT_PATCHES else None
        return plan.run(self._family.tile(view))


class _Plan(Layers):
    """The programs for tiles of one size. Each change in the number of rows starts another."""

    def __init__(
        self, pool: Pool, family: SpecFamily, matrices: Matrices, size: tuple[int, int], *, exact: bool
    ) -> None:
        spec, self._patches, self.size = family.vision, family.patches(*size), size
        self._pool, self._exact, self.programs = pool, exact, list[Program]()
        count, first = size[0] * size[1] // self._patches.side**2, int(bool(spec.class_token))
        super().__init__(self._begin(count), family.checkpoint, matrices)
        self._start, x = self._positions(family, count), zeros(first + count, spec.width)
        self._values = zeros(count, matrices[spec.patch_embedding.modules][0].inputs)
        self._linear(x[first:], spec.patch_embedding, self._values)

        self._begin(len(x)).rowwise(x, x, plus=self._start)
        if spec.first_norm:
            self.program.rowwise(x, x, self._norm(spec.first_norm))
        angles, tapped = self._patches.angles, {index: zeros(*x.shape) for index, _ in spec.taps}
        self._rope = None if angles is None else np.concatenate([np.cos(angles), np.sin(angles)], 1, dtype=np.float32)
        for index, block in enumerate(spec.blocks):
            self._attention(x, block.attention)
            self._mlp(x, block.mlp)
            if index in tapped:
                self.program.rowwise(tapped[index], x)
        sources = (x, spec.projector), *((tapped[index], steps) for index, steps in spec.taps)
        self._x, self._features = x, [self._project(source[first:], steps) for source, steps in sources]

    def run(self, tile: Floats) -> Floats:
        self._values[:], self._x[0] = self._patches.cut(tile), 0
        for program in self.programs:
            program.run([Span(0, np.arange(program.rows), 0)])
        return np.stack(self._features)

    def _begin(self, rows: int) -> Program:
        self.program = Program(self._pool, rows, 0)
        self.programs.append(self.program)
        return self.program

    def _positions(self, family: SpecFamily, count: int) -> Floats:
        """What is added to the patches' embeddings, below the class token's row if there is one."""
        spec, patches = family.vision, self._patches
        rows, first = zeros(count, spec.width), zeros(spec.width)
        if spec.position_table:
            assert patches.table_rows is not None and patches.table_weights is not None
            table = family.checkpoint.tensor(spec.position_table).reshape(-1, spec.width)
            for indices, weights in zip(patches.table_rows, patches.table_weights, strict=True):
                rows += table[indices] * weights[:, None]
            first = table[0]
        if spec.class_token:
            return np.concatenate([family.checkpoint.tensor(spec.class_token).reshape(1, -1) + first, rows])
        return rows

    def _attention(self, x: Floats, layer: Attention) -> None:
        q, k, v, _ = self._qkv(x, layer, self._rope)
        windows = self._patches.windows if layer.windowed else np.arange(len(x))[None]
        assert windows is not None
        heads = self.program.buffer("heads", q.shape[1])
        self.program.attend_windows(heads, (q, k, v), layer.head_dim, windows, exact=self._exact)
        self._residual(x, layer.out, layer, heads)

    def _project(self, x: Floats, steps: Sequence[Step]) -> Floats:
        program = self._begin(len(x))
        for number, step in enumerate(steps):
            name = f"step {number}"
            match step:
                case Linear():
                    x = self._linear(name, step, x)
                case Merge(rows):
                    x = x.reshape(-1, rows * x.shape[1])
                    program = self._begin(len(x))
                case Mean(rows):
                    parts = columns(x.reshape(-1, rows * x.shape[1]), *[x.shape[1]] * (rows - 1))
                    program, x = self._begin(len(parts[0])), parts[0]
                    for index, part in enumerate(parts[1:], 2):
                        y = program.buffer(name, part.shape[1])
                        program.rowwise(y, part, plus=x, scale=1 / rows if index == rows else 1)
                        x = y
                case Norm():
                    program.rowwise(x, x, self._norm(step))
                case Affine(module):
                    weight, bias = (self._checkpoint.tensor(f"{module}.{part}") for part in ("weight", "bias"))
                    program.rowwise(x, x, Normalizer(None, len(weight), 0, weight, bias))
                case _:
                    program.rowwise(x, None, gate=x, activation=step)
        return x
