"""The frames that a model gets of a video, within its token budget."""

from dataclasses import dataclass, replace
from functools import lru_cache

from PIL import Image

from vlmchat.documents.model import Budget
from vlmchat.errors import InputError
from vlmchat.families.video import Size, VideoForm, video_form
from vlmchat.pictures import load, video_frames
from vlmchat.pictures.selection import format_time
from vlmchat.pictures.video_frames import Probe
from vlmchat.request import Clip, Detail, FramePair, Picture
from vlmchat.text import counted

_CONTEXT_SHARE = 0.6
_SIDES = (1536, 1024, 768, 512)
"""A frame's long side. The fewer the frames, as of a screen recording, the larger each can be."""
_LOW_FRAMES, _CPU_FRAMES = 8, 32

Group = tuple[float, ...]
"""The times of the frames that become one picture: one, or a pair."""


@dataclass(frozen=True)
class Sampled:
    frames: tuple[tuple[float, Picture], ...]
    parts: tuple[str | Picture, ...]
    """The frames in the model's own form."""
    notice: str


def sample(cover: Picture, model: Budget, detail: Detail, share: float = 1) -> Sampled:
    """`share` is this video's part of what a message's videos may fill. It blocks."""
    clip, form = cover.origin, video_form(model.family, model.backend)
    assert isinstance(clip, Clip)
    if model.sees_one_picture:
        raise InputError(
            f"This model sees one picture at a time, and {clip.file.name} is a video.",
            "Choose another, such as smolvlm2-256m.",
        )

    def reduced(side: int) -> Size:
        scale = min(side / max(cover.width, cover.height), 1)
        return form.size(max(round(cover.width * scale), 1), max(round(cover.height * scale), 1))

    def tokens(size: Size) -> int:
        shape = replace(cover, width=size[0], height=size[1], pair=FramePair(b"", 0) if form.takes_pairs else None)
        return model.known_tokens(shape, "auto") or size[0] * size[1] // 700 + 100

    room, least = int(_CONTEXT_SHARE * share * model.context_tokens), tokens(reduced(_SIDES[-1]))
    wanted = {"low": _LOW_FRAMES, "auto": _CPU_FRAMES if model.device == "cpu" else form.most_frames}
    most = max(min(wanted.get(detail, form.most_frames), form.most_frames, room // least), 1)
    groups, passed_over = _groups(clip, form, most, detail == "high")
    times = tuple(time_s for group in groups for time_s in group)
    size = form.published_size(cover.width, cover.height, len(times)) if detail == "high" else None
    if not size or len(groups) * tokens(size) > room:
        size = next(each for each in map(reduced, _SIDES) if len(groups) * tokens(each) <= most * least)
    frames = _frames(clip, times, size, Image.Resampling.BICUBIC if form.takes_pairs else Image.Resampling.LANCZOS)
    length_s = clip.end_s - clip.start_s
    notice = f"The model sees {counted(len(frames), 'frame')} of {clip.file.name}"
    notice += f", from {format_time(times[0])} to {format_time(times[-1])}." if len(times) > 1 else "."
    if passed_over or video_frames.probe_step(length_s, form.frames_per_s) > 1:
        notice += " What happens between them is missed: --from and --to choose a part."
    pictures = _paired(dict(frames), groups) if form.takes_pairs else frames
    return Sampled(frames, tuple(form.parts(pictures, length_s)), notice)


def _groups(clip: Clip, form: VideoForm, most: int, published: bool) -> tuple[list[Group], bool]:
    """And whether frames were left out that differ. Only neighbours are paired: two screens would blur each other."""
    length_s, each = clip.end_s - clip.start_s, 1 + form.takes_pairs
    with load.open_clip(clip) as video:
        times = form.published_times(length_s, video.frames_per_s) if published else None
    if times and len(times) <= most * each:
        times = [clip.start_s + time_s for time_s in times]
        return [tuple(times[at : at + each]) for at in range(0, len(times), each)], length_s > len(times) + 1
    runs: list[list[Probe]] = []
    for probe in _distinct(clip, form.frames_per_s):
        if runs and len(runs[-1]) < each and probe.time_s - runs[-1][0].time_s <= 1.2 / form.frames_per_s:
            runs[-1].append(probe)
        else:
            runs.append([probe])
    kept = {probe.time_s for probe in video_frames.thinned([run[0] for run in runs], most)}
    return [tuple(probe.time_s for probe in run) for run in runs if run[0].time_s in kept], len(runs) > most


def _paired(frames: dict[float, Picture], groups: list[Group]) -> tuple[tuple[float, Picture], ...]:
    """A frame that stands alone is paired with itself."""
    pairs = []
    for group in groups:
        first, last = group[0], group[-1]
        pair = frames[first].paired(frames[last], first - groups[0][0])
        assert isinstance(pair.origin, Clip)
        pairs.append(((first + last) / 2, replace(pair, origin=replace(pair.origin, end_s=last))))
    return tuple(pairs)


@lru_cache(4)
def _distinct(clip: Clip, per_s: float) -> list[Probe]:
    with load.open_clip(clip) as video:
        return video_frames.distinct(video, clip.start_s, clip.end_s, per_s)


@lru_cache(4)
def _frames(
    clip: Clip, times: tuple[float, ...], size: Size, resample: Image.Resampling
) -> tuple[tuple[float, Picture], ...]:
    frames = []
    with load.open_clip(clip) as video:
        for time_s in times:
            image = video.at(time_s).image().resize(size, resample)
            picture = Picture.of(*size, image.tobytes(), f"{clip.file.name} at {format_time(time_s)}")
            frames.append((time_s, replace(picture, origin=replace(clip, start_s=time_s, end_s=time_s))))
    return tuple(frames)
