"""What goes towards the model: pictures, turns, sampling settings and the choice of model."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Detail = Literal["low", "auto", "high"]
Weights = Literal["auto", "full", "8bit", "4bit"]
Region = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""


@dataclass(frozen=True)
class Picture:
    """Upright, opaque sRGB pixels. Make one with `Picture.of`, which computes the hash."""

    width: int
    height: int
    rgb: bytes = field(repr=False, compare=False)
    sha256: str
    """Of the size and the pixels: the key of every cache."""
    name: str = ""
    """For people only. It never reaches the model."""
    document: bool = False
    """Looks like print, so `--detail auto` spends more tiles on it."""
    region: Region | None = None
    """The part of the upright original that the pixels show, when they are a crop or a reduction of it."""

    @classmethod
    def of(
        cls, width: int, height: int, rgb: bytes, name: str = "", document: bool = False, region: Region | None = None
    ) -> "Picture":
        assert len(rgb) == width * height * 3
        digest = hashlib.sha256(f"{width}x{height}:".encode())
        digest.update(rgb)
        return cls(width, height, rgb, digest.hexdigest(), name, document, region)


@dataclass(frozen=True)
class Turn:
    """One message. Its pictures come before its text."""

    role: Literal["user", "assistant"]
    text: str
    pictures: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. `None` stands for the model's published setting."""

    max_tokens: int = 1024
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    beams: int = 1
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """A whole conversation, ending with the user's turn that is to be answered."""

    turns: tuple[Turn, ...]
    system: str = ""
    detail: Detail = "auto"
    sampling: Sampling = Sampling()
    think: bool = False
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class Choice:
    """The model and the way to run it, as the user asked for them."""

    model: str
    """A catalogue name, a hub id with an optional `@revision`, or a folder."""
    backend: str = "auto"
    device: str = "auto"
    weights: Weights = "auto"
    offline: bool = False
    trust_remote_code: bool = False
    force: bool = False
    """Go ahead although the model seems too big for this machine."""
    tensor_parallel: int = 1
    url: str = ""
    """The server of the `remote` back end."""
    beam_search: bool = False
    """Whether one is wanted, which `auto` has to know."""

    def suited_to(self, sampling: Sampling) -> "Choice":
        return replace(self, beam_search=sampling.beams > 1)


@dataclass(frozen=True)
class Target:
    """A `Choice` with everything settled: no field is `auto`, and the model is on disk."""

    model: str
    folder: str
    revision: str
    """The hub's commit, or a fingerprint of a local folder's files."""
    backend: str
    device: str
    weights: Weights
    trust_remote_code: bool = False
    tensor_parallel: int = 1
