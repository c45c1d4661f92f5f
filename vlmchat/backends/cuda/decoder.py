"""The language model of every family with a spec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vlmchat.backends.cuda.batch import RowFormat, Rows, Spans
from vlmchat.backends.cuda.layers import AttentionLayer, Layer
from vlmchat.backends.cuda.loader import Loader
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.families.spec import DecoderSpec, Linear


def table_of(name: str) -> Linear:
    return Linear(name.removesuffix(".weight"))


def row_format(spec: DecoderSpec, pages: int) -> RowFormat:
    frequencies = {bool(each.sliding_window): each.rotary_dim // 2 for each in spec.attentions}
    return RowFormat((frequencies.get(False, 0), frequencies.get(True, 0)), pages)


@dataclass(frozen=True, eq=False)
class Pass:
    """A batch on its way through the layers."""

    x: Tensor
    batch: Rows | Spans
    caches: Mapping[int, Tensor]
    """The pages or the recurrent states of each layer that has its own."""
    taps: Sequence[Tensor]
    """What DeepStack adds to the outputs of the first layers."""
    per_layer: Sequence[Tensor]

    def through(self, ops: TorchOps, spec: DecoderSpec, index: int, layer: Layer) -> None:
        x, batch = self.x, self.batch
        if isinstance(layer.mixer, AttentionLayer):
            source = spec.blocks[index].attention.kv_source
            layer.mixer(
                ops, x, partial(ops.attend, cache=self.caches[index if source is None else source], batch=batch)
            )
        else:
            layer.mixer(ops, x, self.caches[index], batch)
        layer.ffn(ops, x)
        if layer.per_layer:
            layer.per_layer(ops, x, self.per_layer[index])
        if layer.scale is not None:
            x *= layer.scale
        if index < len(self.taps):
            x += self.taps[index]


class Embedding:
    def __init__(self, spec: DecoderSpec, loader: Loader) -> None:
        self.table = loader.matrix(table_of(spec.embedding))
        self._ops = loader.ops
        self._layers = len(spec.blocks)
        own = spec.per_layer
        self._per_layer = own and (
            loader.matrix(table_of(own.table)),
            loader.matrix(own.projection),
            loader.norm(own.norm),
        )

    def __call__(
        self, ids: Tensor, batch: Rows | Spans, caches: Mapping[int, Tensor], pictures: tuple[Tensor, Tensor] | None
    ) -> Pass:
        """`pictures` are the indices of some tokens, and their features `[1 + taps, tokens, width]`."""
        ops, inputs = self._ops, [self._ops.lookup(self.table, ids)]
        if pictures:
            indices, features = pictures
            inputs += [inputs[0].new_zeros(inputs[0].shape) for _ in features[1:]]
            for target, source in zip(inputs, features, strict=True):
                target.index_copy_(0, indices, source)
        slices: Sequence[Tensor] = ()
        if self._per_layer:
            table, projection, norm = self._per_layer
            rows = ops.lookup(table, ids)
            ops.add_norm(
                rows.view(-1, len(norm.gain)), ops.linear(inputs[0], projection).view(-1, len(norm.gain)), norm
            )
            slices = rows.chunk(self._layers, 1)
        return Pass(inputs[0], batch, caches, inputs[1:], slices)


class Decoder:
    def __init__(self, spec: DecoderSpec, loader: Loader) -> None:
        self.spec = spec
        self.ops = loader.ops
        self.embedding = Embedding(spec, loader)
        self.layers = [loader.layer(block) for block in spec.blocks]
        self.last_norm = loader.norm(spec.last_norm)
        self.head = self.embedding.table if spec.head == table_of(spec.embedding) else loader.matrix(spec.head)

    def __call__(
        self,
        ids: Tensor,
        batch: Rows | Spans,
        caches: Mapping[int, Tensor],
        pictures: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The last layer's output `[tokens, width]`."""
        tokens = self.embedding(ids, batch, caches, pictures)
        for index, layer in enumerate(self.layers):
            tokens.through(self.ops, self.spec, index, layer)
        return tokens.x

    def score(self, logits: Tensor, x: Tensor) -> None:
        self.ops.score(logits, x, self.head, self.last_norm)
        if cap := self.spec.soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
