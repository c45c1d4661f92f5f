"""The fit check: whether a model fits this machine, and which one suits it best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vlmchat import files, machine, paths
from vlmchat.backends import registry
from vlmchat.backends.memory import Needs, shape_of
from vlmchat.backends.registry import Runtime
from vlmchat.errors import TooBigError
from vlmchat.events import Notice, Report
from vlmchat.families.base import Family
from vlmchat.models import catalogue, engines, store
from vlmchat.models.catalogue import Entry, Shape
from vlmchat.request import Detail, ResolvedModel, Weights
from vlmchat.text import counted, human_size

_MOST_OFFLOADED = 0.3
"""The share of a dense model's weights that may stay in RAM. Every token waits for all of them to cross the bus."""


@dataclass(frozen=True)
class Room:
    """What the machine offers. Asking takes a moment, so ask once for a whole list of models."""

    disk_bytes: int
    ram_bytes: int
    free_ram_bytes: int
    gpus: tuple[machine.Gpu, ...]
    cores: int

    @classmethod
    def here(cls) -> "Room":
        disk = files.free_bytes(paths.models_dir())
        return cls(disk, machine.total_ram_bytes(), machine.free_ram_bytes(), tuple(machine.gpus()), machine.cores())

    def gpu(self, device: str) -> machine.Gpu | None:
        return next((card for card in self.gpus if f"cuda:{card.index}" in (device, f"{device}:0")), None)


@dataclass(frozen=True)
class Verdict:
    fits: bool
    reason: str
    """A whole sentence, with the numbers that decide the matter."""
    backend: str = ""
    device: str = ""
    weights: Weights = "auto"
    needs: Needs | None = None
    slow: bool = False
    """It fits, but is too much work for this CPU to be pleasant, or leaves more in RAM than half of its experts."""
    needs_torch: bool = False
    offloads: bool = False
    """It fits because some of its weights stay in RAM."""


def _memory(need: Needs, device: str, room: Room) -> list[tuple[str, int, int, int]]:
    """Each kind of memory used, the one that holds the weights first: its name, the need, the total and the free."""
    ram = ("RAM", need.ram_bytes, room.ram_bytes, room.free_ram_bytes)
    card = room.gpu(device)
    return [("GPU memory", need.gpu_bytes, card.total_bytes, card.free_bytes), ram] if card else [ram]


def _offloaded(need: Needs, shape: Shape, card: machine.Gpu) -> tuple[Needs, float]:
    """With what the card cannot hold in RAM, and the share of the weights that a token may then wait for.

    As it was if that share is too large. Per-layer embeddings are always in RAM, and cost no time there.
    """
    table = int(shape.share(shape.table_parameters) * need.engine_bytes)
    excess = max(need.gpu_bytes - table - card.total_bytes, 0)
    if excess > max(shape.share(shape.idle_parameters), _MOST_OFFLOADED) * (need.engine_bytes - table):
        excess = 0
    moved = replace(need, ram_bytes=need.ram_bytes + table + excess, gpu_bytes=need.gpu_bytes - table - excess)
    return moved, excess / max(need.engine_bytes, 1)


def _ways(
    shape: Shape, runtime: Runtime, weights: Weights, room: Room, cards: int
) -> Iterator[tuple[Weights, Needs, float]]:
    """The precisions to try in order, each with its needs and the share of its weights that is offloaded.

    Floats are rounded further before any are offloaded. Weights that come quantized are offloaded first.
    """
    backend, card = registry.backend(runtime[0]), room.gpu(runtime[1])
    precisions: list[Weights] = [weights] if weights != "auto" else list(backend.auto_weights)
    if shape.quantized_bytes and weights == "auto" and "8bit" in precisions:
        precisions = ["8bit"] if shape.narrow else [each for each in precisions if each != "full"]
    for precision in precisions:
        need, share = backend.memory_needs(shape, runtime[1], precision, cards), 0.0
        if card and backend.offloads and precision != "full":
            need, share = _offloaded(need, shape, card)
        if not share or shape.quantized_bytes or precision == precisions[-1]:
            yield precision, need, share


def _judge(
    shape: Shape,
    download_bytes: int,
    built: Sequence[ResolvedModel],
    runtime: Runtime,
    weights: Weights,
    room: Room,
    cards: int,
) -> Verdict:
    name, device = runtime
    ways = list(_ways(shape, runtime, weights, room, cards))
    fitting = (way for way in ways if all(row[1] <= row[2] for row in _memory(way[1], device, room)))
    precision, need, offloaded = next(fitting, ways[-1])
    memory = _memory(need, device, room)
    short = [row for row in memory if row[1] > row[2]]
    kind, needed, total, _ = (short or memory)[0]
    kept = shape.quantized_bytes and precision != "full" and (shape.narrow or precision == "8bit")
    held = "its weights as they are" if kept else f"{precision} weights"
    reason = f"Needs about {human_size(needed)} of {kind} with {held}, and there is {human_size(total)}."
    if offloaded and not short:
        rest = human_size(int(offloaded * need.engine_bytes))
        reason = f"The GPU's {human_size(total)} cannot hold all of this model, so about {rest} stay in RAM."
        reason += " That is slower."
    has_engine = any((target.backend, target.weights) == (name, precision) for target in built)
    disk = download_bytes + (0 if has_engine else need.engine_bytes)
    if not short and disk > room.disk_bytes:
        reason = f"Needs about {human_size(disk)} of disk, and {human_size(room.disk_bytes)} is free."
    fits = not short and disk <= room.disk_bytes
    active = shape.parameters - shape.idle_parameters - shape.table_parameters
    if slow := fits and device == "cpu" and active > room.cores * registry.backend(name).parameters_per_core:
        reason += f" It will be slow on {counted(room.cores, 'CPU core')}."
    slow = slow or (fits and offloaded > shape.share(shape.idle_parameters) / 2)
    return Verdict(fits, reason, name, device, precision, need, slow, offloads=fits and offloaded > 0)


def judge(entry: Entry, runtimes: Sequence[Runtime], room: Room | None = None, weights: Weights = "auto") -> Verdict:
    """How a catalogue model would fare on the first of `runtimes` that runs it, as `--backend auto` would choose."""
    able = (runtime for runtime in runtimes if runtime[0] in entry.backends)
    runtime = min(able, key=lambda runtime: registry.backend(runtime[0]).auto_needs_check, default=None)
    if runtime is None:
        if "transformers" in entry.backends and (why := registry.backend("transformers").unavailable("cpu")):
            return Verdict(False, f"Needs the torch extra: {why}", needs_torch=True)
        return Verdict(False, f"Needs the {' or '.join(entry.backends)} back end, which is not available here.")
    download_bytes = 0 if any(model.name == entry.name for model in store.installed()) else entry.download_bytes
    built = [engine.target for engine in engines.installed() if engine.target.model == entry.name]
    return _judge(entry.shape, download_bytes, built, runtime, weights, room or Room.here(), 1)


def recommend(runtimes: Sequence[Runtime], room: Room | None = None) -> Entry:
    """The best model that is not gated, fits without going down to 4 bits, and is not slow. Else the starter.

    It must run on the first runtime's device, or a GPU would stay idle.
    """
    room = room or Room.here()
    runtimes = [runtime for runtime in runtimes if runtime[1] == runtimes[0][1]]
    for entry in sorted(catalogue.entries(), key=lambda entry: -entry.merit):
        if entry.merit and not entry.gated:
            verdict = judge(entry, runtimes, room)
            roomy = verdict.needs is not None and (
                (verdict.needs.gpu_bytes and not verdict.offloads)
                or verdict.needs.ram_bytes < room.ram_bytes * 0.7  # other programs need some too
            )
            if verdict.fits and roomy and not verdict.slow and verdict.weights != "4bit":
                return entry
    starter = catalogue.find(catalogue.STARTER)
    assert starter
    return starter


def assess(family: Family, runtime: Runtime, weights: Weights, detail: Detail = "auto", cards: int = 1) -> Verdict:
    """As `judge`, for any model whose JSON files are on disk."""
    folder = family.checkpoint.folder
    total, held = store.weight_bytes(folder)
    built = [engine.target for engine in engines.installed() if engine.target.folder == str(folder)]
    return _judge(shape_of(family, runtime[1], detail), total - held, built, runtime, weights, Room.here(), cards)


def _fits_the_cpu(family: Family, detail: Detail) -> bool:
    able = (
        each for each in registry.runtimes() if each[1] == "cpu" and not registry.backend(each[0]).unsupported(family)
    )
    return (runtime := next(able, None)) is not None and assess(family, runtime, "auto", detail).fits


def require(
    family: Family,
    backend: str,
    device: str,
    weights: Weights,
    report: Report = lambda event: None,
    *,
    detail: Detail = "auto",
    cards: int = 1,
) -> None:
    """Raise `TooBigError` for a model that the machine cannot hold, and tell of one that other programs crowd out."""
    verdict = assess(family, (backend, device), weights, detail, cards)
    if not verdict.fits:
        way = "--device cpu runs it without the GPU. " if device != "cpu" and _fits_the_cpu(family, detail) else ""
        raise TooBigError(
            f"This model does not fit this machine. {verdict.reason}",
            f"{way}Choose one that fits from `vlmchat ls --all`, or add --force to try it anyway.",
        )
    assert verdict.needs
    kind, needed, _, free = _memory(verdict.needs, device, Room.here())[verdict.offloads]
    if needed > free:
        report(Notice(f"This model needs about {human_size(needed)} of {kind}, and {human_size(free)} is free now."))
