"""A GGUF model with its mmproj file, read as the Hugging Face checkpoint that it was converted from."""

from collections import Counter
from functools import cached_property
from math import prod
from pathlib import Path

from vlmchat.errors import DamagedModelError, VlmchatError
from vlmchat.families.checkpoint import Checkpoint, Config
from vlmchat.families.gguf.blocks import bits
from vlmchat.families.gguf.files import find_files, is_gguf
from vlmchat.families.gguf.metadata import json_files, vocabulary
from vlmchat.families.gguf.weights import weights
from vlmchat.families.tensors import Tensor

__all__ = ["GgufCheckpoint", "is_gguf", "model_files"]


def model_files(path: Path) -> list[Path]:
    """Each part of the model at `path`, and then its mmproj if that is apart. Only their headers are read."""
    files = find_files(path)
    return list(dict.fromkeys(header.file for header in (*files.parts, files.mmproj)))


class GgufCheckpoint(Checkpoint):
    """Its `folder` is the path that was given, which may be the model's file."""

    is_gguf = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.files = find_files(path)
        self.vocabulary = vocabulary(self.files)

    @cached_property
    def _json_files(self) -> dict[str, Config]:
        return json_files(self.files, self.vocabulary)

    def json(self, name: str) -> Config:
        return self._json_files.get(name, {})

    def damaged(self, name: str, problem: object) -> DamagedModelError:
        return self.files.model.damaged(str(problem))

    def _lacking(self, name: str) -> VlmchatError:
        return DamagedModelError(f"The GGUF files of {self.folder} have no weight for {name}.", "Fetch them again.")

    def _stored_tensors(self) -> dict[str, Tensor]:
        return weights(self.files, self.config)

    def weights_by_bits(self) -> Counter[float]:
        """How many weights an engine holds at each width. A sound encoder's are of no use to it."""
        counts: Counter[float] = Counter()
        for name, stored in (self.files.model_tensors | self.files.mmproj.tensors).items():
            if not name.startswith(("a.", "mm.a.")):
                counts[bits(stored)] += prod(stored.shape)
        return counts
