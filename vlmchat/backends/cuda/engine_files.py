"""An engine's folder: one file for each quantized matrix, and a list of them with the kernels' settings.

Whatever is not quantized is read from the checkpoint, so an engine with full weights is only the list.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from vlmchat.backends.cuda.device import in_host_memory
from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.matrix import Matrix
from vlmchat.errors import DamagedEngineError, VlmchatError
from vlmchat.families.spec import Linear

_LIST = "engine.json"
_VERSION = 1
_SIZES = ("inputs", "bits", "blocked", "zero")


def _damaged(file: Path, problem: object) -> DamagedEngineError:
    return DamagedEngineError(f"The engine file {file} cannot be read: {problem}.", "Build the engine again.")


@dataclass
class EngineFiles:
    folder: Path
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of a `Matrix` that are no tensors, by the first module of a `Linear`."""
    settings: dict[str, Setting] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "EngineFiles":
        try:
            stored = json.loads((folder / _LIST).read_bytes())
            if stored["version"] > _VERSION:
                raise VlmchatError(f"The engine in {folder} is from a newer vlmchat.", "Upgrade vlmchat.")
            return cls(folder, stored["packed"], stored["settings"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder / _LIST, error) from error

    def finish(self) -> None:
        stored = {"version": _VERSION, "packed": self.quantized, "settings": self.settings}
        (self.folder / _LIST).write_text(json.dumps(stored))

    def _file(self, linear: Linear) -> Path:
        return self.folder / f"{linear.modules[0]}.safetensors"

    def __contains__(self, linear: Linear) -> bool:
        return linear.modules[0] in self.quantized

    def nbytes(self, module: str) -> int:
        file = self._file(Linear(module))
        try:
            return file.stat().st_size
        except OSError as error:
            raise _damaged(file, error) from error

    def write(self, linear: Linear, matrix: Matrix) -> None:
        self._file(linear).write_bytes(save({name: tensor.cpu() for name, tensor in matrix.tensors.items()}))
        self.quantized[linear.modules[0]] = {name: getattr(matrix, name) for name in _SIZES}

    def read(self, linear: Linear, device: torch.device, dtype: torch.dtype, offloaded: bool = False) -> Matrix:
        try:
            parts = load_file(self._file(linear))
            bias = parts.pop("bias").to(device, dtype) if "bias" in parts else None
            matrix = Matrix(**parts, **self.quantized[linear.modules[0]], offloaded=offloaded)
        except (OSError, SafetensorError, TypeError) as error:
            raise _damaged(self._file(linear), error) from error
        placed = matrix.changed(lambda tensor: in_host_memory(tensor, device) if offloaded else tensor.to(device))
        return replace(placed, bias=bias)
