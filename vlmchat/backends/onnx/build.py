"""Builds an engine: `embedding.npy`, and the graphs `vision` and `decoder`.

Each graph is an `.onnx` file, with its weights in a `.data` file.
"""

import itertools
from pathlib import Path

import numpy as np

from vlmchat.backends.onnx.decoder_graph import DecoderGraph
from vlmchat.backends.onnx.layers import FOUR_BIT, Layers, Recipe, Scheme
from vlmchat.backends.onnx.vision_graph import write_encoder
from vlmchat.backends.ort.graph import Graph
from vlmchat.events import Progress, Report
from vlmchat.families.base import SpecFamily
from vlmchat.request import ResolvedModel, Weights

_CAREFUL = Scheme(8, rotation=64, by_row=True)
DECODER: dict[Weights, Recipe] = {
    "full": Recipe(),
    "8bit": Recipe(qkv=_CAREFUL, out=_CAREFUL, up=_CAREFUL, down=_CAREFUL, head=_CAREFUL),
    "4bit": Recipe(qkv=_CAREFUL, out=FOUR_BIT, up=FOUR_BIT, down=FOUR_BIT, head=_CAREFUL),
}


def build(family: SpecFamily, target: ResolvedModel, folder: Path, report: Report) -> None:
    weights, vision, spec = target.weights, family.vision, family.decoder
    steps, total = itertools.count(1), len(vision.blocks) + len(spec.blocks) + 1

    def step_done() -> None:
        report(Progress("build", "Writing the engine", next(steps), total))

    embedding_type = np.float32 if weights == "full" else np.float16
    np.save(folder / "embedding.npy", family.checkpoint.stored(spec.embedding).astype(embedding_type))
    write_encoder(family, weights, folder, step_done)
    with (folder / "decoder.data").open("wb") as data:
        layers = Layers(Graph(data), family.checkpoint)
        DecoderGraph(layers, spec, len(vision.taps), DECODER[weights]).write(step_done)
        layers.graph.save(folder / "decoder.onnx")
    step_done()
