"""Which GGUF files make up a model, told by their names alone: the quantization's tag, the splits and the mmproj."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from vlmchat.errors import InputError

DEFAULT_TAG = "Q4_K_M"
"""As in llama.cpp and Ollama."""
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})$")
_TAG = re.compile(r"(?i)(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|FP16|MXFP4\w*))(?![a-z0-9])")
_NOT_A_MODEL = re.compile(r"(?i)mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-|^\.")
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")
"""The order of preference. Reading suffers from a rounded encoder, and it is the small part."""


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_projector(path: str) -> bool:
    return is_gguf(path) and "mmproj" in PurePosixPath(path).name.lower()


def stem(path: str) -> str:
    """What all the splits of one model share."""
    return _SPLIT.sub("", path[: -len(".gguf")])


def models(paths: Iterable[str]) -> dict[str, list[str]]:
    """The language models among these files: each one's splits in order, by their `stem`."""
    found = defaultdict(list)
    for path in sorted(paths):
        if is_gguf(path) and not _NOT_A_MODEL.search(PurePosixPath(path).name):
            found[stem(path)].append(path)
    return dict(found)


def _tag(name: str) -> str:
    """Mostly it ends the name, but Google's is as in `gemma-4-E2B_q4_0-it`."""
    name = PurePosixPath(name).name
    return str([name, *map(str.upper, _TAG.findall(name))][-1])


def _model(found: dict[str, list[str]], tag: str, repository: str) -> list[str]:
    """A tag is also any ending of the file's name. `Q4_K_M` takes `UD-Q4_K_M` only where there is no plain one."""
    tag = "" if tag.lower() == "latest" else stem(tag) if is_gguf(tag) else tag
    wanted = (tag or DEFAULT_TAG).upper()
    ending = [name for name in found if re.search(rf"(?<![A-Z0-9_]){re.escape(wanted)}$", name.upper())]
    matches = [name for name in ending if _tag(name) == wanted] or ending
    matches = matches or [name for name in found if _tag(name) == wanted]
    if not tag and len(found) == 1:
        matches = list(found)
    if len(matches) != 1:
        tags = [PurePosixPath(name).name for name in matches] or sorted(set(map(_tag, found)))
        raise InputError(
            f"{repository} has {'more than one' if matches else 'no'} {wanted} model.",
            f"Name one of {', '.join(tags)}, as in {repository}:{tags[0]}.",
        )
    splits = found[matches[0]]
    if (split := _SPLIT.search(splits[0][: -len(".gguf")])) and int(split[2]) != len(splits):
        raise InputError(
            f"{repository} has {len(splits)} of the {int(split[2])} files of {matches[0]}.", "Choose another tag."
        )
    return splits


def choose(paths: Iterable[str], tag: str, repository: str) -> list[str]:
    """The files of a repository that `tag` stands for: every split, and last the mmproj."""
    paths = list(paths)
    if not (found := models(paths)):
        raise InputError(f"{repository} has no GGUF model.", f"Leave out :{tag}." if tag else "Choose another model.")
    splits = _model(found, tag, repository)

    def rank(path: str) -> tuple[int, int, str]:
        """In a repository of several sizes, a projector is named after its model."""
        words = set(re.split(r"[-/]", stem(path).upper()))
        shared = (words - {_tag(stem(splits[0]))}) & set(re.split(r"[-/]", stem(splits[0]).upper()))
        kinds = [index for index, kind in enumerate(_PROJECTOR_TYPES) if re.search(rf"(?i)\b{kind}\b", path)]
        return -len(shared), min(kinds, default=len(_PROJECTOR_TYPES)), path

    projector = min(filter(is_projector, paths), key=rank, default=None)
    if projector is None:
        raise InputError(
            f"{repository} has no mmproj file, so its model cannot read pictures.",
            "Choose a repository that has one, or a model from `vlmchat ls --all`.",
        )
    return [*splits, projector]
