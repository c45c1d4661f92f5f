"""What goes towards the model: pictures, turns, sampling settings and the choice of model."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal

Detail = Literal["low", "auto", "high"]
Weights = Literal["auto", "full", "8bit", "4bit"]
Region = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""
ANSWER_TOKENS = 1024


@dataclass(frozen=True)
class File:
    """A document or video that is opened again for each question: at `path`, or in `data` if it has none."""

    name: str
    fingerprint: str
    """A hash of its content."""
    path: str = ""
    data: bytes = field(default=b"", repr=False, compare=False)


@dataclass(frozen=True)
class Pages:
    """Some or all of a document's pages."""

    file: File
    selection: str
    """As for `--pages`, with every end given."""
    count: int
    """In the whole file."""


@dataclass(frozen=True)
class Clip:
    """A stretch of a video."""

    file: File
    start_s: float
    end_s: float


@dataclass(frozen=True)
class FramePair:
    """What makes a picture a temporal patch of a video: two frames that the encoder takes as one."""

    second: bytes = field(repr=False, compare=False)
    """The later frame's pixels."""
    offset_s: float
    """From the video's first pair."""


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
    origin: Pages | Clip | None = None
    """What it stands for, of which the pixels are the first page or frame. `documents` settles what a model sees."""
    pair: FramePair | None = None
    """Only in what a model is shown of a video. A chat holds the video itself, so this is never stored."""

    @property
    def is_cover(self) -> bool:
        """Whether it stands for more than its own pixels: a video, or several pages."""
        return isinstance(self.origin, Clip) or (self.origin is not None and not self.origin.selection.isdigit())

    @classmethod
    def of(
        cls, width: int, height: int, rgb: bytes, name: str = "", document: bool = False, region: Region | None = None
    ) -> "Picture":
        assert len(rgb) == width * height * 3
        digest = hashlib.sha256(f"{width}x{height}:".encode())
        digest.update(rgb)
        return cls(width, height, rgb, digest.hexdigest(), name, document, region)

    def paired(self, second: "Picture", offset_s: float) -> "Picture":
        digest = hashlib.sha256(f"{self.sha256} {second.sha256} {offset_s}".encode())
        return replace(self, sha256=digest.hexdigest(), pair=FramePair(second.rgb, offset_s))


@dataclass(frozen=True)
class ToolCall:
    """The model's call of a tool: an event of an answer, and a part of an assistant's turn."""

    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class ToolResult:
    """The first part of a `tool` turn, which names the call. The turn's other parts are what the tool gave."""

    call_id: str
    name: str


Role = Literal["user", "assistant", "tool"]
Part = str | Picture | ToolCall | ToolResult


@dataclass(frozen=True)
class Turn:
    """One message: its parts, in the order in which the model gets them."""

    role: Role
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, role: Role, text: str, pictures: Sequence[Picture] = ()) -> "Turn":
        """The usual message: pictures, then text."""
        return cls(role, (*pictures, text))

    @property
    def text(self) -> str:
        """All its text, with a line break between two parts."""
        return "\n".join(part for part in self.parts if isinstance(part, str) and part)

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(part for part in self.parts if isinstance(part, Picture))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))

    def map_text(self, change: Callable[[str], str]) -> "Turn":
        return replace(self, parts=tuple(change(part) if isinstance(part, str) else part for part in self.parts))

    def map_pictures(self, change: Callable[[Picture], Picture]) -> "Turn":
        return replace(self, parts=tuple(change(part) if isinstance(part, Picture) else part for part in self.parts))


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. `None` stands for the model's published setting."""

    max_tokens: int | None = None
    """Of reasoning and answer together. Without it the answer gets `ANSWER_TOKENS`, and reasoning is not counted."""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    beams: int = 1
    stop: tuple[str, ...] = ()
    repetition_penalty: float | None = None
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the answer."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token that the answer holds."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that the answer holds the token."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Token ids, and what is added to their logits."""
    logprobs: int | None = None
    """Send each answer token's log probability, with this many of the likeliest tokens in its place."""

    @property
    def limit(self) -> int:
        return ANSWER_TOKENS if self.max_tokens is None else self.max_tokens


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""


@dataclass(frozen=True)
class Request:
    """A whole conversation. Its last turn is answered or, if it is the assistant's, continued."""

    turns: tuple[Turn, ...]
    system: str = ""
    detail: Detail = "auto"
    sampling: Sampling = Sampling()
    think: bool = False
    schema: dict[str, Any] | None = None
    """For an answer in words, and not for tool calls."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    parallel_calls: bool = True

    @property
    def continues(self) -> bool:
        return self.turns[-1].role == "assistant"


class Priority(IntEnum):
    PERSON = 0
    PREFILL = 1
    """A prompt that is likely to be asked about soon."""
    BATCH = 2


@dataclass(frozen=True)
class ModelOptions:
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
    seeded: bool = False
    needs_logits: bool = False
    """These three say what a request wants, which `auto` has to know. A schema and logprobs need the logits."""

    @property
    def is_remote(self) -> bool:
        """Whether another server answers, and no model of this machine."""
        return self.backend == "remote"

    @property
    def server(self) -> str:
        """The host and port that questions go to, without any password; empty for a local model."""
        host = self.url.split("://")[-1].partition("/")[0].rpartition("@")[2].lower()
        return (host or "a server") if self.is_remote else ""

    def local(self) -> "ModelOptions":
        """For what can only concern this machine's models."""
        return replace(self, backend="auto") if self.is_remote else self

    def suited_to(self, sampling: Sampling, schema: object = None) -> "ModelOptions":
        needs_logits = schema is not None or sampling.logprobs is not None
        return replace(
            self, beam_search=sampling.beams > 1, seeded=sampling.seed is not None, needs_logits=needs_logits
        )


@dataclass(frozen=True)
class ResolvedModel:
    """A `ModelOptions` with everything settled: no field is `auto`, and the model is on disk."""

    model: str
    folder: str
    revision: str
    """The hub's commit, or a fingerprint of a local folder's files."""
    backend: str
    device: str
    weights: Weights
    trust_remote_code: bool = False
    tensor_parallel: int = 1
