"""Qwen2.5-VL: a picture at its own size through a rotary ViT with windows, and positions on three axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil, floor, inf, sqrt
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlmchat.families import pixels
from vlmchat.families.base import SpecFamily
from vlmchat.families.boxes import Frame
from vlmchat.families.checkpoint import Config
from vlmchat.families.detail import LOW_PIXELS
from vlmchat.families.layers import gated_mlp, llama_decoder, rope_settings, rotary, vit_attention
from vlmchat.families.prompt import Layout, Prompt, Rotary, Slot
from vlmchat.families.spec import (
    Attention,
    Block,
    DecoderSpec,
    Floats,
    Ints,
    Linear,
    Merge,
    Norm,
    Patches,
    VisionSpec,
)
from vlmchat.request import Detail, Picture, Request

LONGEST_ASPECT = 200
"""The published processor refuses longer strips. We pad them to this shape."""


class Qwen25Vl(SpecFamily):
    title = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    text_defaults: ClassVar[Config] = {"rms_norm_eps": 1e-5, "max_position_embeddings": 32768, "rope_theta": 1e6}
    usual_generation: ClassVar[Config] = {"repetition_penalty": 1.05}
    vision_defaults: ClassVar[Config] = {
        "depth": 32,
        "hidden_act": "silu",
        "num_heads": 16,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "tokens_per_second": 4,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    }

    @cached_property
    def _tower(self) -> Config:
        return self.vision_defaults | self.checkpoint.vision_config

    @property
    def _token_side(self) -> int:
        """The pixels along one side of the square that becomes a token."""
        return int(self._tower["patch_size"] * self._tower["spatial_merge_size"])

    def _pixel_range(self, settings: Config) -> tuple[int, int]:
        size = settings.get("size") or {}
        return (
            settings.get("min_pixels") or size.get("shortest_edge") or 56 * 56,
            settings.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280,
        )

    def layout(self, width: int, height: int, detail: Detail, max_pixels: int) -> Layout:
        least, most = self._pixel_range(self.checkpoint.preprocessor)
        return self._fitted(width, height, least, min(most, {"low": LOW_PIXELS, "auto": max_pixels}.get(detail, most)))

    def _fitted(self, width: int, height: int, least: float, most: float) -> Layout:
        side, (width, height) = self._token_side, pixels.canvas_size(width, height, LONGEST_ASPECT)
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            shrink = sqrt(height * width / most)
            columns, rows = (max(floor(length / shrink / side), 1) for length in (width, height))
        elif columns * rows * side**2 < least:
            grow = sqrt(least / (height * width))
            columns, rows = (ceil(length * grow / side) for length in (width, height))
        return Layout(columns * side, rows * side, 1, columns * rows)

    def video_pixels(self) -> tuple[int, int]:
        """The fewest and the most that the video processor allows."""
        own = self.checkpoint.json("processor_config.json").get("video_processor")
        return self._pixel_range(
            own or self.checkpoint.json("video_preprocessor_config.json") or self.checkpoint.preprocessor
        )

    def frame_size(self, width: int, height: int, least: float = 1, most: float = inf) -> tuple[int, int]:
        """The nearest size of whole tokens, within these numbers of pixels."""
        return self._fitted(width, height, least, most).seen

    def picture_layout(self, picture: Picture, detail: Detail, device: str) -> Layout:
        """A pair of frames comes at a `frame_size`."""
        if picture.pair:
            return self._fitted(picture.width, picture.height, 1, inf)
        return super().picture_layout(picture, detail, device)

    def render(self, request: Request, literal: Callable[[str], str] | None = None) -> str:
        """Pairs of one video that have no words between them share their markers."""
        first, *texts = super().render(request, literal).split(self.placeholder)
        pictures = [picture for turn in request.turns for picture in turn.pictures]
        for index, picture in enumerate(pictures[1 : len(texts)]):
            if picture.pair and picture.pair.offset_s and texts[index] == "<|vision_end|><|vision_start|>":
                texts[index] = ""
        return self.placeholder.join([first, *texts])

    def views(self, picture: Picture, layout: Layout) -> list[pixels.View]:
        if picture.pair:
            frames = [np.frombuffer(rgb, np.uint8) for rgb in (picture.rgb, picture.pair.second)]
            return [pixels.View.of(np.stack(frames, axis=1).reshape(picture.height, picture.width, 6))]
        canvas, size = pixels.to_array(picture), pixels.canvas_size(picture.width, picture.height, LONGEST_ASPECT)
        if size != (picture.width, picture.height):
            canvas = np.asarray(pixels.pad(pixels.to_image(picture), *size))
        return [pixels.View(canvas, (layout.width, layout.height), pixels.resampling(self.checkpoint.preprocessor))]

    def frame(self, slot: Slot) -> Frame:
        size = pixels.canvas_size(slot.picture.width, slot.picture.height, LONGEST_ASPECT)
        return Frame(0, 0, *size, (slot.layout.width, slot.layout.height))

    @property
    def _plain(self) -> Patches:
        """Without positions."""
        return Patches(*(self._tower[key] for key in ("patch_size", "spatial_merge_size", "temporal_patch_size")))

    def _coordinates(self, width: int, height: int) -> tuple[Ints, Ints]:
        """The row and the column of each patch."""
        rows, columns = (length // self._tower["patch_size"] for length in (height, width))
        return np.divmod(pixels.merge_order(rows, columns, self._tower["spatial_merge_size"]), columns)

    def _angles(self, rows: Ints, columns: Ints) -> Floats:
        half = self._tower["hidden_size"] // self._tower["num_heads"] // 2
        theta = (self._tower.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        frequencies = theta ** (-np.arange(0, half, 2) / half)
        return np.hstack([np.outer(rows, frequencies), np.outer(columns, frequencies)]).astype(np.float32)

    def patches(self, width: int, height: int) -> Patches:
        rows, columns = self._coordinates(width, height)
        side = self._tower["window_size"] // self._token_side * self._tower["spatial_merge_size"]
        across = columns.max() // side + 1
        windows = np.full(((rows.max() // side + 1) * across, side * side), -1)
        windows[rows // side * across + columns // side, rows % side * side + columns % side] = np.arange(len(rows))
        windows = np.take_along_axis(windows, np.argsort(windows < 0, axis=1, kind="stable"), axis=1)
        return replace(self._plain, angles=self._angles(rows, columns), windows=windows)

    def transformers_inputs(self, slots: Sequence[Slot]) -> dict[str, NDArray[Any]]:
        patch = self._tower["patch_size"]
        return {
            "pixel_values": np.concatenate([self._plain.cut(tile) for tile in self.all_tiles(slots)]),
            "image_grid_thw": np.array(
                [(1, slot.layout.height // patch, slot.layout.width // patch) for slot in slots]
            ),
        }

    def _axes(self, count: int) -> tuple[int, ...]:
        sections = rope_settings(self.text_config).get("mrope_section", (16, 24, 24))
        return tuple(axis for axis, length in enumerate(sections) for _ in range(length))

    def with_positions(self, ids: Ints, slots: tuple[Slot, ...]) -> Prompt:
        """A picture's tokens share one time and count rows and columns from it. Text goes on after the largest.

        Pairs of frames that follow each other directly count from the first one's place, and go on in time.
        """
        ids, positions = ids.copy(), np.tile(np.arange(len(ids)), (3, 1))
        start = after = 0
        for slot in slots:
            first, pair = slot.indices[0], slot.picture.pair
            goes_on, after = pair is not None and first == after, slot.indices[-1] + 1
            start = start if goes_on else positions[0, first]
            grid = np.stack(np.divmod(np.arange(slot.layout.tokens), slot.layout.width // self._token_side))
            ticks = int(pair.offset_s * self._tower["tokens_per_second"] + 1e-6) if pair and goes_on else 0
            positions[:, first:after] = start + np.vstack([np.full_like(grid[0], ticks), grid])
            positions[:, after:] = positions[:, first:after].max() + 1 + np.arange(len(ids) - after)
            if pair:
                ids[slot.indices] = self.token("<|video_pad|>")
        frequencies = rotary(self.text_config).frequencies
        return Prompt(ids, slots, Rotary(frequencies, self._axes(len(frequencies))), positions)

    def _vit_attention(self, layer: str, norm: Norm) -> Attention:
        qkv, out = Linear(f"{layer}.attn.qkv"), Linear(f"{layer}.attn.proj")
        return vit_attention(norm, qkv, out, self._tower["hidden_size"], self._tower["num_heads"], rope=True)

    @cached_property
    def vision(self) -> VisionSpec:
        tower = self.checkpoint.module("visual", "model.visual")

        def block(index: int) -> Block:
            layer = f"{tower}.blocks.{index}"
            first, second = (Norm(f"{layer}.norm{n}", "rms", 1e-6) for n in (1, 2))
            return Block(
                replace(self._vit_attention(layer, first), windowed=index not in self._tower["fullatt_block_indexes"]),
                gated_mlp(self.checkpoint, f"{layer}.mlp", second, self._tower["hidden_act"]),
            )

        return VisionSpec(
            width=self._tower["hidden_size"],
            patch_embedding=Linear(f"{tower}.patch_embed.proj"),
            blocks=tuple(map(block, range(self._tower["depth"]))),
            projector=(
                Norm(f"{tower}.merger.ln_q", "rms", 1e-6),
                Merge(self._tower["spatial_merge_size"] ** 2),
                Linear(f"{tower}.merger.mlp.0"),
                "gelu",
                Linear(f"{tower}.merger.mlp.2"),
            ),
        )

    @cached_property
    def decoder(self) -> DecoderSpec:
        return llama_decoder(self.checkpoint, self.text_config)
