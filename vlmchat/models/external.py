"""The GGUF vision models in LM Studio's and Ollama's stores. They are used in place, and the stores are only read."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmchat import files, paths
from vlmchat.errors import InputError
from vlmchat.models import gguf

PROGRAMS = {"lmstudio": "LM Studio", "ollama": "Ollama"}
"""By the prefix of their models' names."""
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LIBRARY = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class External:
    name: str
    model: Path
    blobs: Mapping[str, Path] = field(default_factory=dict)
    """Ollama's files, whose names tell nothing, by the names that a reader looks for."""
    problem: str = ""
    """Why it cannot run, where the store alone tells."""

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.blobs.values() or [self.model] if path.is_file())

    def path(self) -> Path:
        """What `open_family` takes. For Ollama that is a folder of our own, with links."""
        if self.problem:
            raise InputError(self.problem)
        if not self.blobs:
            return self.model
        digest = hashlib.sha256(ascii(self.blobs).encode()).hexdigest()[:8]
        folder = paths.data_dir() / "links" / (re.sub(r"[^\w.]+", "-", self.name)[:80] + f"-{digest}")
        for name, target in self.blobs.items():
            if not (folder / name).is_symlink():
                with files.writing(folder), suppress(FileExistsError):
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / name).symlink_to(target)
        return folder


def program(name: str) -> str:
    """The program whose store a name such as `ollama:llava:7b` points into. Empty for any other name."""
    prefix, colon, _ = name.partition(":")
    return PROGRAMS.get(prefix.lower(), "") if colon else ""


def _glob(root: Path, pattern: str) -> list[Path]:
    """Another user's store may be closed to us."""
    with suppress(OSError):
        return sorted(path for path in root.glob(pattern) if path.is_file())
    return []


def _lm_studio_root() -> Path:
    if named := os.environ.get("VLMCHAT_LM_STUDIO"):
        return Path(named).expanduser().absolute()
    home = Path.home() / ".lmstudio"
    with suppress(OSError, ValueError):
        home = Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip())
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
    return home / "models"


def _lm_studio() -> Iterator[External]:
    """`PUBLISHER/REPOSITORY/` holds the files, with an mmproj among them if the model reads pictures."""
    root = _lm_studio_root()
    found = _glob(root, "*/*/*.gguf")
    for folder in sorted({path.parent for path in found if gguf.is_projector(path.name)}):
        own = [path for path in found if path.parent == folder] + _glob(folder, "*/*-of-*.gguf")
        for stem, splits in gguf.models(map(str, own)).items():
            yield External(f"lmstudio:{folder.parent.name}/{Path(stem).name}", Path(splits[0]))


def _blob(root: Path, reference: dict[str, Any]) -> Path:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest := str(reference["digest"])):
        raise ValueError(digest)
    return root.absolute() / "blobs" / digest.replace(":", "-")


def _variants(root: Path, manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Itself, or of a list with one for each of Ollama's runners, those that were pulled. llama.cpp's is first."""
    for each in sorted(manifest.get("manifests") or [manifest], key=lambda each: each.get("runner") != "llamacpp"):
        with suppress(FileNotFoundError):
            yield each if each.get("layers") else json.loads(_blob(root, each).read_bytes())


def _ollama_model(root: Path, name: str, manifest: dict[str, Any]) -> External | None:
    parts, projectors, adapters = (
        [_blob(root, layer) for layer in manifest["layers"] if layer["mediaType"] == _LAYER + kind]
        for kind in ("model", "projector", "adapter")
    )
    if not parts or not parts[0].exists():
        return None
    links = {f"model-{number:05}-of-{len(parts):05}.gguf": part for number, part in enumerate(parts, 1)}
    links = links if parts[1:] else {"model.gguf": parts[0]}
    if projectors:
        links["mmproj.gguf"] = projectors[0]
    else:
        with parts[0].open("rb") as file:  # its own dialect has the vision encoder inside, or it has none
            if b".vision.block_count" not in file.read(1 << 20):
                return None
    adapted = f"{name} has a LoRA adapter, which vlmchat does not apply." if adapters else ""
    return External(name, parts[0], links, adapted)


def _ollama() -> Iterator[External]:
    """`manifests/HOST/NAMESPACE/MODEL/TAG` names the blobs by their media type. Since 0.40 it is `manifests-v2`."""
    named = os.environ.get("OLLAMA_MODELS")
    for root in [Path(named).expanduser()] if named else [Path.home() / ".ollama" / "models", _OLLAMA_SERVICE]:
        for file in (*_glob(root / "manifests-v2", "*/*/*/*"), *_glob(root / "manifests", "*/*/*/*")):
            name = "ollama:" + _OLLAMA_LIBRARY.sub("", "{}/{}/{}:{}".format(*file.parts[-4:]))
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                variants = _variants(root, json.loads(file.read_bytes()))
                yield from filter(None, (_ollama_model(root, name, each) for each in variants))


def listed() -> list[External]:
    found: dict[str, External] = {}
    for each in (*_lm_studio(), *_ollama()):
        found.setdefault(each.name, each)
    return list(found.values())


def require(name: str) -> External:
    """Ollama's `:latest` may be left out."""
    known = list(_ollama() if program(name) == PROGRAMS["ollama"] else _lm_studio())
    for each in known:
        if each.name.lower() in (name.lower(), f"{name.lower()}:latest"):
            return each
    present = ", ".join(dict.fromkeys(each.name for each in known))
    others = f"It has {present}." if present else "`vlmchat ls` lists those that it finds."
    raise InputError(f"{program(name)}'s store has no vision model {name.partition(':')[2]}.", others)
