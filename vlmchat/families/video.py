"""How each family takes a video: which frames, at what size, and the words around them."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from vlmchat.families.base import Family
from vlmchat.families.qwen2_5_vl import Qwen25Vl
from vlmchat.families.qwen3_vl import Qwen3Vl
from vlmchat.request import Picture

Size = tuple[int, int]

_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
    " eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty"


class VideoForm:
    """Labelled frames, for a model that has no form of its own."""

    frames_per_s = 1.0
    most_frames = 64
    """A pair counts as one."""
    takes_pairs = False

    def size(self, width: int, height: int) -> Size:
        """What a frame of this size is squeezed to."""
        return width, height

    def published_size(self, width: int, height: int, frames: int) -> Size | None:
        """Where the model's own processor decides that by the video."""
        return None

    def published_times(self, length_s: float, rate: float) -> list[float] | None:
        """The times that the model's own processor takes, from the clip's start."""
        return None

    def parts(self, frames: Sequence[tuple[float, Picture]], length_s: float) -> list[str | Picture]:
        """A pair's time is the middle of its two."""
        labelled: list[str | Picture] = [f"These are {len(frames)} frames from a video, in order."]
        for time_s, frame in frames:
            labelled += [f"\nFrame at {time_s:.1f} seconds:", frame]
        return [*labelled, "\n\n"]


class SmolVlm2Video(VideoForm):
    def __init__(self, side: int) -> None:
        self._side = side

    def size(self, width: int, height: int) -> Size:
        return self._side, self._side

    def published_times(self, length_s: float, rate: float) -> list[float]:
        total = max(round(length_s * rate), 1)
        first, last = (int(rate), int(total - rate)) if length_s - 2 > self.most_frames else (0, total - 1)
        count = min(max(round(length_s), 1), self.most_frames)
        return [int(index) / rate for index in np.unique(np.linspace(first, min(last, total - 1), count, dtype=int))]

    def parts(self, frames: Sequence[tuple[float, Picture]], length_s: float) -> list[str | Picture]:
        count, length = _in_words(len(frames)), timedelta(seconds=int(length_s))
        text = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        parts: list[str | Picture] = []
        for time_s, frame in frames:
            parts += [f"{text}\nFrame from {int(time_s // 60):02}:{int(time_s % 60):02}:", frame]
            text = ""
        return [*parts, "\n\n"]


class Qwen25Video(VideoForm):
    """Its only timestamps are the pairs' positions."""

    frames_per_s = 2.0
    takes_pairs = True

    def __init__(self, family: Qwen25Vl) -> None:
        self._family = family

    def size(self, width: int, height: int) -> Size:
        return self._family.frame_size(width, height)

    def published_size(self, width: int, height: int, frames: int) -> Size:
        return self._family.frame_size(width, height, *self._family.video_pixels())

    def _count(self, length_s: float, rate: float) -> tuple[int, int]:
        """The frames to take, and those that the clip has."""
        total = max(round(length_s * rate), 1)
        return min(max(int(total / rate * self.frames_per_s), 4), total), total

    def published_times(self, length_s: float, rate: float) -> list[float]:
        count, total = self._count(length_s, rate)
        return [index * total / (count // 2 * 2) / rate for index in range(count // 2 * 2)]

    def parts(self, frames: Sequence[tuple[float, Picture]], length_s: float) -> list[str | Picture]:
        return [frame for _, frame in frames]


class Qwen3Video(Qwen25Video):
    most_frames = 128

    def published_size(self, width: int, height: int, frames: int) -> Size:
        """Its limits are for all frames together."""
        least, most = (pixels / (frames + frames % 2) for pixels in self._family.video_pixels())
        return self._family.frame_size(width, height, least, most)

    def published_times(self, length_s: float, rate: float) -> list[float]:
        count, total = self._count(length_s, rate)
        return [int(index) / rate for index in np.linspace(0, total - 1, count).round()]

    def parts(self, frames: Sequence[tuple[float, Picture]], length_s: float) -> list[str | Picture]:
        return [part for time_s, frame in frames for part in (f"<{time_s:.1f} seconds>", frame)]


def video_form(family: Family | None, backend: str) -> VideoForm:
    """`None` is a server's model. TensorRT-LLM's own processor takes our frames only as still pictures."""
    if isinstance(family, Qwen25Vl) and backend != "trtllm":
        return Qwen3Video(family) if isinstance(family, Qwen3Vl) else Qwen25Video(family)
    if family and family.checkpoint.config.get("model_type") == "smolvlm":
        return SmolVlm2Video(int(family.checkpoint.preprocessor["max_image_size"]["longest_edge"]))
    return VideoForm()


def _in_words(number: int) -> str:
    if number < 20:
        return _ONES.split()[number]
    return _TENS.split()[number // 10 - 2] + f"-{_in_words(number % 10)}" * bool(number % 10)
