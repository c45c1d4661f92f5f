"""The models that vlmchat knows by name. The facts are in `catalogue.toml`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

STARTER = "smolvlm-256m"


@dataclass(frozen=True)
class Shape:
    """The sizes that decide how much memory a model takes."""

    parameters: int
    cache_values: int
    """What each token adds to the KV cache: 2 x attention layers x key heads x head size."""
    picture_tokens: int
    tiles: int
    tile_patches: int
    """These three are for the largest picture allowed."""
    vision_width: int
    quantized_bytes: int = 0
    """The size of weights that come quantized, which an engine keeps as they are."""
    narrow: bool = False
    """Whether some of those have under 8 bits. `4bit` then leaves the model as it is too."""
    idle_parameters: int = 0
    """Those of the experts that one token does not use."""
    table_parameters: int = 0
    """Those of per-layer embeddings, of which a token reads one row."""

    def share(self, parameters: int) -> float:
        return parameters / max(self.parameters, parameters, 1)


@dataclass(frozen=True)
class Entry:
    name: str
    hub_id: str
    model_type: str
    good_at: str
    licence: str
    download_bytes: int
    backends: tuple[str, ...]
    shape: Shape
    merit: int = 0
    """Of the models that fit, the highest is recommended. 0 is for specialists and older designs."""
    score: float | None = None
    """On RealWorldQA, unquantized and with thinking, as its maker's model card gives it."""
    gated: bool = False
    keeps_history: bool = True


@cache
def entries() -> tuple[Entry, ...]:
    import tomllib

    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(
        Entry(name, **row | {"backends": tuple(row["backends"]), "shape": Shape(**row["shape"])})
        for name, row in table.items()
    )


def find(name: str) -> Entry | None:
    """By its name or its hub id, in any letter case."""
    return next((entry for entry in entries() if name.lower() in (entry.name, entry.hub_id.lower())), None)
