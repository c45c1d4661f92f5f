"""A model's folder, read without any ML runtime: its JSON files and its tensors, one at a time."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vlmchat.errors import DamagedModelError, VlmchatError
from vlmchat.families.pickled import map_pickled
from vlmchat.families.spec import Floats, Linear

Config = dict[str, Any]


@dataclass(frozen=True)
class _Entry:
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    file: Path | None = None


def _read(file: Path, name: str) -> NDArray[Any]:
    """The file is mapped for this read alone, so memory holds one tensor."""
    import ml_dtypes  # noqa: F401 - teaches numpy bfloat16, and is too slow to import before a tensor is read

    with safe_open(file, "numpy") as tensors:
        tensor: NDArray[Any] = tensors.get_tensor(name)
    return tensor


def _safetensors_entries(file: Path) -> dict[str, _Entry]:
    with safe_open(file, "numpy") as tensors:
        shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118 - no mapping
    return {name: _Entry(tuple(shape), partial(_read, file, name), file) for name, shape in shapes.items()}


def _pickled_entries(file: Path) -> dict[str, _Entry]:
    return {name: _Entry(tensor.shape, tensor.copy) for name, tensor in map_pickled(file).items()}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def damaged(self, name: str, problem: object) -> DamagedModelError:
        return DamagedModelError(
            f"The model file {self.folder / name} cannot be read: {problem}.", "Fetch the model again."
        )

    def json(self, name: str) -> Config:
        """The file's content, or `{}` when the checkpoint has no such file."""
        try:
            content = json.loads((self.folder / name).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from error
        if not isinstance(content, dict):
            raise self.damaged(name, "it holds no JSON object")
        return content

    @cached_property
    def config(self) -> Config:
        return self.json("config.json")

    @property
    def vision_config(self) -> Config:
        return self.config.get("vision_config") or {}

    @cached_property
    def preprocessor(self) -> Config:
        """The picture settings, which newer checkpoints nest in `processor_config.json`."""
        settings = self.json("processor_config.json").get("image_processor") or self.json("preprocessor_config.json")
        if not settings:
            raise self.damaged("preprocessor_config.json", "it is missing")
        return settings

    def _shards(self) -> list[str]:
        for whole in ("model.safetensors", "pytorch_model.bin"):
            if (self.folder / whole).exists():
                return [whole]
            if homes := self.json(f"{whole}.index.json").get("weight_map"):
                return sorted(set(homes.values()))
        return ["model.safetensors"]

    @cached_property
    def _index(self) -> dict[str, _Entry]:
        index: dict[str, _Entry] = {}
        for shard in self._shards():
            try:
                index |= (_pickled_entries if shard.endswith(".bin") else _safetensors_entries)(self.folder / shard)
            except (OSError, SafetensorError, ValueError) as error:
                raise self.damaged(shard, error) from error
        return index

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def _entry(self, name: str) -> _Entry:
        if name not in self._index:
            raise VlmchatError(
                f"The model in {self.folder} has no weight named {name}.", "Try it with --backend transformers."
            )
        return self._index[name]

    def module(self, *spellings: str) -> str:
        """The first of these module names that has weights, as checkpoints of different ages nest them differently."""
        for spelling in spellings:
            if any(name.startswith(spelling + ".") for name in self._index):
                return spelling
        return spellings[0]

    def derive(self, module: str, source: str, change: Callable[[Floats], Floats], *shape: int) -> str:
        """Add `module`, whose weight is `change` of the tensor `source`, of its shape unless one is given.

        So a family folds into the weights what would otherwise be a switch in every back end.
        """
        self._index[f"{module}.weight"] = _Entry(shape or self.shape(source), lambda: change(self.tensor(source)))
        return module

    def file(self, name: str) -> Path | None:
        """The safetensors file that holds a tensor as it is, if one does."""
        return self._entry(name).file

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def stored(self, name: str) -> NDArray[Any]:
        """A tensor in its stored type."""
        return self._entry(name).read()

    def tensor(self, name: str) -> Floats:
        return self.stored(name).astype(np.float32, copy=False)

    def count(self, *linears: Linear) -> int:
        """How many weights these have, without their biases."""
        return sum(prod(self.shape(f"{module}.weight")) for linear in linears for module in linear.modules)

    def linear(self, linear: Linear) -> tuple[Floats, Floats | None]:
        """The weight `[outputs, inputs]`, and the bias if any of the modules has one."""
        weights = [self.tensor(f"{module}.weight") for module in linear.modules]
        weights = [weight.reshape(len(weight), -1) for weight in weights]
        weight = weights[0] if len(weights) == 1 else np.concatenate(weights)
        names = [f"{module}.bias" for module in linear.modules]
        if not any(name in self for name in names):
            return weight, None
        biases = [
            self.tensor(name) if name in self else np.zeros(len(part), np.float32)
            for name, part in zip(names, weights, strict=True)
        ]
        return weight, np.concatenate(biases)
