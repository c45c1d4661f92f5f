"""Qwen3-VL: Qwen2.5-VL's geometry with a stretched position table, interleaved axes and DeepStack features."""

from dataclasses import replace
from functools import cached_property
from math import isqrt
from typing import ClassVar

import numpy as np

from vlmchat.families.boxes import Frame
from vlmchat.families.checkpoint import Config
from vlmchat.families.layers import rope_settings, vit_mlp
from vlmchat.families.prompt import Slot
from vlmchat.families.qwen2_5_vl import Qwen25Vl
from vlmchat.families.spec import Block, Floats, Ints, Linear, Merge, Norm, Patches, Step, VisionSpec

INSTRUCT: Config = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
THINKING: Config = {"do_sample": True, "temperature": 1.0, "top_k": 20, "top_p": 0.95}
"""From the model cards. No `generation_config.json` of Qwen's has the presence penalty."""


def _neighbours(cells: Ints, side: int) -> tuple[Ints, Floats]:
    """Linear interpolation along one axis of the table, corner to corner: rows and weights `[2, cells]`."""
    exact = cells * (side - 1) / max(cells.max(), 1)
    below = exact.astype(np.int64)
    share = (exact - below).astype(np.float32)
    return np.stack([below, np.minimum(below + 1, side - 1)]), np.stack([1 - share, share])


class Qwen3Vl(Qwen25Vl):
    title = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    text_defaults: ClassVar[Config] = {
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "mrope_section": (24, 20, 20),
    }
    vision_defaults: ClassVar[Config] = {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
    }

    def generation_config(self, thinking: bool) -> Config:
        """A checkpoint either always thinks or never does. One that is published as greedy stays so."""
        card = THINKING if "<think>" in (self.text.template_source() or "") else INSTRUCT
        own = self._published_generation
        return card | own if not own or own.get("do_sample") else own

    def frame(self, slot: Slot) -> Frame:
        return replace(super().frame(slot), extent=(1000, 1000))

    def patches(self, width: int, height: int) -> Patches:
        rows, columns = self._coordinates(width, height)
        side = isqrt(self._tower["num_position_embeddings"])
        (down, down_weights), (across, across_weights) = _neighbours(rows, side), _neighbours(columns, side)
        return replace(
            self._plain,
            table_rows=(down[:, None] * side + across).reshape(4, -1),
            table_weights=(down_weights[:, None] * across_weights).reshape(4, -1),
            angles=self._angles(rows, columns),
        )

    def _axes(self, count: int) -> tuple[int, ...]:
        sections = (self.text_config | rope_settings(self.text_config))["mrope_section"]
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))

    @cached_property
    def vision(self) -> VisionSpec:
        tower = self.checkpoint.module("model.visual", "visual")
        merge = Merge(self._tower["spatial_merge_size"] ** 2)

        def norm(module: str) -> Norm:
            return Norm(module, "layer", 1e-6)

        def block(layer: str) -> Block:
            return Block(
                self._vit_attention(layer, norm(f"{layer}.norm1")),
                vit_mlp(norm(f"{layer}.norm2"), f"{layer}.mlp.linear_", self._tower["hidden_act"]),
            )

        def mlp(merger: str) -> tuple[Step, ...]:
            return Linear(f"{merger}.linear_fc1"), "gelu", Linear(f"{merger}.linear_fc2")

        def tap(merger: str) -> tuple[Step, ...]:
            return merge, norm(f"{merger}.norm"), *mlp(merger)

        tapped = self._tower["deepstack_visual_indexes"]
        return VisionSpec(
            width=self._tower["hidden_size"],
            patch_embedding=Linear(f"{tower}.patch_embed.proj"),
            position_table=f"{tower}.pos_embed.weight",
            blocks=tuple(block(f"{tower}.blocks.{index}") for index in range(self._tower["depth"])),
            projector=(norm(f"{tower}.merger.norm"), merge, *mlp(f"{tower}.merger")),
            taps=tuple((index, tap(f"{tower}.deepstack_merger_list.{k}")) for k, index in enumerate(tapped)),
        )
