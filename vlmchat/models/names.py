"""What a user may call a model: a catalogue name, a hub id with an optional `:TAG` and `@revision`, or a path."""

# ruff: noqa: PTH111, PTH112, PTH113 - unlike pathlib, os.path never raises for a name that is no path

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from vlmchat.errors import InputError
from vlmchat.models import catalogue, gguf

_WORD = r"\w(?:(?!--|\.\.)[\w.-]){0,95}(?<![.-])"
_NAME = re.compile(rf"(?P<id>{_WORD}(?:/{_WORD}(?::{_WORD})?)?)(?:@(?P<revision>\w[\w./+-]{{0,59}}))?", re.ASCII)
_PAGE = re.compile(r"^(?:https?://)?(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)(?:/tree/main)?/?$")
_GGUF_PAGE = re.compile(
    r"^(?:https?://)?(?:huggingface\.co|hf\.co)/([^/]+/[^/]+)/(?:blob|resolve)/main/(?:.*/)?(.+?)"
    r"(?:-\d{5}-of-\d{5})?\.gguf(?:\?.*)?$"
)


@dataclass(frozen=True)
class Reference:
    """A model that a store can hold."""

    id: str
    """A hub id with the `:TAG` of any GGUF quantization, or a single word for a folder that came in a bundle."""
    revision: str = "main"

    @property
    def on_hub(self) -> bool:
        return "/" in self.id

    @property
    def repository(self) -> str:
        return self.id.partition(":")[0]

    @property
    def tag(self) -> str:
        return self.id.partition(":")[2]

    @property
    def _suffix(self) -> str:
        return "" if self.revision == "main" else f"@{self.revision}"

    @property
    def name(self) -> str:
        """The shortest spelling, which listings and chats use."""
        entry = catalogue.find(self.id)
        return (entry.name if entry else self.id) + self._suffix

    @property
    def slug(self) -> str:
        """Its folder in a store. The hub ignores the case of ids."""
        return quote(self.id.lower().replace("/", "--") + self._suffix, safe="@")


def reference(name: str) -> Reference | None:
    """`name` read as anything but a folder."""
    match = _NAME.fullmatch(_PAGE.sub(r"\1", _GGUF_PAGE.sub(r"\1:\2", name.strip())))
    if not match:
        return None
    entry = catalogue.find(match["id"])
    return Reference(entry.hub_id if entry else match["id"], match["revision"] or "main")


def _holds_model(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.isfile(folder / "config.json") or any(gguf.is_gguf(path.name) for path in folder.iterdir())
    return False


def parse(name: str) -> Reference | Path:
    """A catalogue name comes before a folder of that name, and a folder that holds a model before a hub id."""
    found = reference(name)
    folder = Path(os.path.expanduser(name))
    listed = found is not None and found.name == name.strip().lower() and catalogue.find(found.id) is not None
    if name and not listed and _holds_model(folder):
        return folder.resolve()
    if gguf.is_gguf(name) and os.path.isfile(folder):  # it may be a link to a blob, with its mmproj beside the link
        return folder.parent.resolve() / folder.name
    if gguf.is_gguf(name) and not (found and found.tag):
        raise InputError(f"There is no file {name}.", "Check the path. A GGUF on the hub is named owner/repo:Q4_K_M.")
    if found is None or (found.on_hub and not listed and os.path.isfile(folder)):
        raise unknown(name)
    return found


def unknown(name: str, installed: Sequence[str] = ()) -> InputError:
    """Why `name` leads to no model."""
    import difflib

    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return InputError(
            f"The folder {name} has no config.json and no GGUF file.", "Name the folder that holds the model's files."
        )
    if os.path.isfile(path):
        return InputError(
            f"{name} is a file, but not named *.gguf. Other models are folders with config.json and the weights.",
            "Name that folder, or one of Ollama's models as ollama:NAME. For a bundle, use `vlmchat bundle import`.",
        )
    if name.startswith((".", "/", "~")) or "\\" in name:
        return InputError(f"There is no folder {name}.", "Check the path.")
    known = [*installed, *(entry.name for entry in catalogue.entries())]
    near = [each for each in known if name and each.startswith(name.lower())] or difflib.get_close_matches(name, known)
    guess = f"Did you mean {near[0]}? " if near else ""
    return InputError(
        f"There is no model called {name!r}.",
        f"{guess}Give a name from `vlmchat ls --all`, a hub id such as owner/model, or a path.",
    )
