"""Quantizing a model: which matrices get how many bits, and the pass over them. The card holds one layer at a time."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vlmchat.backends.cuda import calibration, convert, offload, quantize
from vlmchat.backends.cuda.decoder import Embedding, Pass, row_format, table_of
from vlmchat.backends.cuda.encoder import Encoder
from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.backends.cuda.kv_cache import Cache
from vlmchat.backends.cuda.loader import Loader, parts_of
from vlmchat.backends.cuda.matrix import Matrix
from vlmchat.backends.cuda.prefill import spans_of, tokens_of
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.cuda.weights import NormWeights
from vlmchat.backends.runner import Chunk
from vlmchat.events import Progress, Report
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Activation, Attention, DeltaNet, Experts, Linear

_LARGE_TOWER = {8: 500_000_000, 4: 2_000_000_000}
"""The parameters from which a vision tower gets these bits. Quantizing a small one costs time and saves little."""


def plan(family: SpecFamily, bits: int) -> dict[Linear, int]:
    """The bits of each matrix that is quantized. The vocabulary and the layers that are hurt most keep 8.

    For a matrix that comes quantized, 8 means that it stays as it is. That is so for all of a model that has fewer.
    """
    checkpoint, decoder, tower = family.checkpoint, family.decoder, family.vision.blocks
    stored = (checkpoint.quantization(f"{module}.weight") for linear in decoder.linears for module in linear.modules)
    bits = 8 if any(kind and kind.bits < 8 for kind in stored) else bits
    parameters = checkpoint.count(*family.vision.linears)
    chosen = {table_of(decoder.embedding): 8, decoder.head: 8}
    if decoder.per_layer:
        chosen[table_of(decoder.per_layer.table)] = 8
    if parameters >= _LARGE_TOWER[8]:
        tower_bits = bits if parameters >= _LARGE_TOWER[4] else 8
        chosen |= dict.fromkeys(family.vision.linears, tower_bits) | {block.mlp.down: 8 for block in tower}
    chosen |= dict.fromkeys(decoder.linears, bits)
    # An error in a shared key or value reaches several heads, and they are few.
    chosen |= {each.qkv: 8 for each in decoder.attentions if each.kv_heads < each.heads}
    edge = max(len(decoder.blocks) // 8, 1)
    chosen |= {block.ffn.down: 8 for block in (*decoder.blocks[:edge], *decoder.blocks[-edge:])}
    # These are small, and steer much.
    whole = [block.mixer.ba for block in decoder.blocks if isinstance(block.mixer, DeltaNet)]
    whole += [linear for each in _experts(family) for linear in (each.router, each.shared_gate) if linear]
    mixers = [block.mixer for block in (*decoder.blocks, *tower)]
    split = {mixer.qkv if isinstance(mixer, Attention) else mixer.qkvz for mixer in mixers}
    return {
        part: own
        for linear, own in chosen.items()
        if linear not in whole
        for part in (parts_of(checkpoint, linear) if linear in split else (linear,))
    }


def _experts(family: SpecFamily) -> list[Experts]:
    return [block.ffn for block in family.decoder.blocks if isinstance(block.ffn, Experts)]


class _Quantizer(Loader):
    """Quantizes what it loads. The matrices in `calibrated` stay whole, and wait in `pending` for the caller."""

    def __init__(self, family: SpecFamily, files: EngineFiles, ops: TorchOps, bits: int, report: Report) -> None:
        super().__init__(family.checkpoint, files, ops)
        self.plan = plan(family, bits)
        routed = {linear for each in _experts(family) for linear in (each.up, each.down)}  # each sees too few tokens
        self.calibrated = {linear for linear in family.decoder.linears if self.plan.get(linear) == 4} - routed
        self.pending: dict[Linear, Matrix] = {}
        self.offloaded = offload.always(family.decoder)
        self._report = report

    def matrix(self, linear: Linear, gated: bool = False, scale: str | None = None) -> Matrix:
        if linear in self.plan and linear not in self.calibrated and linear not in self._files:
            if scale:
                matrix = quantize.round_to_nearest(self._whole(linear, gated, scale), self.plan[linear])
            else:
                matrix = convert.quantized(self._checkpoint, linear, gated, self.plan[linear], self.ops.device)
                matrix = replace(matrix, bias=self.biases(linear, gated))
            self.keep(linear, matrix)
        matrix = super().matrix(linear, gated, scale)
        if linear in self.calibrated:
            self.pending[linear] = matrix
        return matrix

    def keep(self, linear: Linear, matrix: Matrix) -> None:
        self._files.write(linear, matrix)
        self._report(Progress("build", "Quantizing the weights", len(self._files.quantized), len(self.plan)))


class _Recorder(TorchOps):
    """Notes what each matrix is given."""

    def __init__(self, ops: TorchOps) -> None:
        super().__init__(ops.device, ops.dtype)
        self.inputs: dict[Matrix, list[Tensor]] = {}

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: NormWeights | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        x = self.norm(x, norm) if norm else x
        self.inputs.setdefault(matrix, []).append(x)
        return super().linear(x, matrix, None, activation, gated)

    def add_linear(self, total: Tensor, x: Tensor, matrix: Matrix) -> None:
        self.inputs.setdefault(matrix, []).append(x)
        super().add_linear(total, x, matrix)


def _calibration(family: SpecFamily, quantizer: _Quantizer) -> list[Pass]:
    """Each calibration prompt, before the first layer. On the way, all but the decoder's layers is quantized."""
    ops, spec = quantizer.ops, family.decoder
    quantizer.matrix(spec.head)
    encoder, embedding = Encoder(family, quantizer), Embedding(spec, quantizer)
    samples = []
    for request in calibration.requests() if quantizer.calibrated else ():
        prompt = family.prompt(request, ops.device.type)
        features = {slot: encoder.join(slot, encoder.encode(encoder.preprocess(slot))) for slot in prompt.slots}
        state = (cache := Cache(ops, spec, len(prompt))).new_state()
        state.reserve(len(prompt))
        chunks = [Chunk(state, prompt, np.maximum(prompt.keys, 0).tolist(), features=features)]
        (ids, pictures), spans = tokens_of(chunks, ops.device), spans_of(chunks, row_format(spec, 0), ops.device)
        samples.append(embedding(ids, spans, cache.layers, pictures))
    return samples


def quantize_model(family: SpecFamily, files: EngineFiles, ops: TorchOps, bits: int, report: Report) -> None:
    quantizer = _Quantizer(family, files, ops, bits, report)
    samples = _calibration(family, quantizer)
    for index, block in enumerate(family.decoder.blocks):
        layer, recorder = quantizer.layer(block), _Recorder(ops)
        for sample in samples:
            sample.through(recorder, family.decoder, index, layer)
        while quantizer.pending:
            linear, matrix = quantizer.pending.popitem()
            quantizer.keep(linear, quantize.gptq(matrix, 4, torch.cat(recorder.inputs.pop(matrix))))
