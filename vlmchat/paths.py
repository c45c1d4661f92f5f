"""Where vlmchat keeps things: under `VLMCHAT_HOME`, or in the platform's folders. Nothing here creates a folder."""

import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_LONGEST_RUNTIME_DIR = 72
"""A socket's whole path has about 104 bytes, so this leaves 30 for its name."""


def _from_variable(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None


def nearest(path: Path) -> Path:
    """`path`, or the first folder above it that exists."""
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def writable(folder: Path) -> bool:
    """Whether files can be made in `folder`, which need not exist yet."""
    existing = nearest(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def config_file() -> Path:
    return (_from_variable("VLMCHAT_HOME") or platformdirs.user_config_path("vlmchat", False)) / "config.toml"


def data_dir() -> Path:
    return _from_variable("VLMCHAT_HOME") or platformdirs.user_data_path("vlmchat", False)


def model_dirs() -> list[Path]:
    """Every model store, in the order of searching: the user's own, then the shared one if there is one."""
    return list(dict.fromkeys(filter(None, [data_dir() / "models", _from_variable("VLMCHAT_MODELS")])))


def models_dir() -> Path:
    """Where new models go: the shared store, unless it is read-only."""
    own, *shared = model_dirs()
    return next(filter(writable, shared), own)


def engines_dir() -> Path:
    return data_dir() / "engines"


def kernels_dir() -> Path:
    """What back ends compile as they run."""
    return data_dir() / "kernels"


def receipts_dir() -> Path:
    """Marks for files that were read and found sound, although their times had changed."""
    return data_dir() / "verified"


def logs_dir() -> Path:
    """A read-only home does not stop an answer: its logs go beside the sockets."""
    folder = data_dir() / "logs"
    return folder if writable(folder) else runtime_dir()


def runtime_dir() -> Path:
    """For sockets: short, writable, and different for each home. Make it with `files.private_folder`."""
    home, session = _from_variable("VLMCHAT_HOME"), _from_variable("XDG_RUNTIME_DIR")
    folder = home / "run" if home else session / "vlmchat" if session else None
    if folder and len(os.fsencode(folder)) <= _LONGEST_RUNTIME_DIR and writable(folder):
        return folder
    owner = os.fsencode(data_dir()) + os.fsencode(Path("~").expanduser())
    name = f"vlmchat-{hashlib.sha256(owner).hexdigest()[:12]}"
    folder = Path(tempfile.gettempdir(), name)
    return folder if len(os.fsencode(folder)) <= _LONGEST_RUNTIME_DIR else Path("/tmp", name)
