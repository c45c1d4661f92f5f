"""Removing models and engines, and what interrupted work or an upgrade has left behind."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from vlmchat import files, paths, settings
from vlmchat.errors import VlmchatError
from vlmchat.models import engines, names, records, store
from vlmchat.models.engines import Engine, KeyOf
from vlmchat.models.names import Reference


class BusyError(VlmchatError):
    """Another process is downloading or building this."""


@dataclass(frozen=True)
class Leftover:
    what: str
    paths: tuple[Path, ...]
    owner: Path
    """The slot or the engine whose lock covers them."""

    @property
    def size_bytes(self) -> int:
        return sum(map(files.folder_bytes, self.paths))


def _unless_busy(folder: Path, what: str) -> AbstractContextManager[None]:
    def refuse() -> None:
        raise BusyError(f"Another vlmchat is working on {what}.", "Let it finish, or cancel it there.")

    return files.locked(store.lock_file(folder), refuse)


def _delete(path: Path) -> int:
    """Gives the bytes freed. A file that the Hugging Face cache shares frees none."""
    freed = files.folder_bytes(path, shared=False)
    with files.writing(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return freed


def remove_engine(engine: Engine) -> int:
    with _unless_busy(engine.folder, f"the engine of {engine.target.model}"):
        return _delete(engine.folder / engines.RECORD) + _delete(engine.folder)


def slots_of(name: str) -> list[Path]:
    """Where the stores hold this model, whole or not."""
    model = store.find(name)
    reference = model.reference if model else names.parse(name)
    return [slot for slot in store.slots() if isinstance(reference, Reference) and slot.name == reference.slug]


def remove_model(name: str) -> int:
    """Remove a model, or its unfinished download, and its engines. A local folder is only taken off the list."""
    model, slots = store.find(name), slots_of(name)
    if not (model or slots):
        store.require(name)
    if slots and not any(map(paths.writable, slots)):
        raise files.DiskError(
            f"{name} is in the shared store {slots[0].parent}, which is read-only for you.",
            f"Ask its owner to remove it. `vlmchat rm --engines {name}` removes your engines of it.",
        )
    freed, configured = 0, model and _is_configured(model)
    for slot in filter(paths.writable, slots):
        with _unless_busy(slot, name):
            store.in_slot(slot)  # refuses a newer format
            # With a plan in the record's place, a kill leaves something that `rm` still knows as its own.
            with files.writing(slot), suppress(FileNotFoundError):
                (slot / store.RECORD).replace(slot / store.PLAN)
            freed += sum(map(_delete, filter(store.is_revision_folder, store.children(slot)))) + _delete(slot)
    if model:
        store.forget(model)
        others = store.installed()
        for engine in engines.installed(model):
            if not any(engines.belongs(engine, other) for other in others):
                freed += remove_engine(engine)
        if configured:  # otherwise the next question would fetch it again
            settings.update(model=None)
    return freed


def _is_configured(model: store.Model) -> bool:
    with suppress(VlmchatError):
        return "VLMCHAT_MODEL" not in os.environ and store.find(settings.load().model) == model
    return False


def _unfinished(slot: Path) -> tuple[Path, ...]:
    model = store.in_slot(slot)
    if model is None:
        return (slot,)
    others = [path for path in store.children(slot) if path.name not in (store.RECORD, model.revision)]
    return (*others, *model.folder.glob("*.part"))


def partial_downloads() -> dict[str, Leftover]:
    """By the model's name."""
    found = {}
    for slot in filter(paths.writable, store.slots()):
        with suppress(records.NewerFormatError):
            name = str((records.read(slot / store.PLAN) or {}).get("name", slot.name.replace("--", "/")))
            if unfinished := _unfinished(slot):
                found[name] = Leftover(f"the unfinished download of {name}", unfinished, slot)
    return found


def leftovers(key_of: KeyOf) -> Iterator[Leftover]:
    """Unfinished downloads and builds, and engines that would never be loaded again."""
    for leftover in partial_downloads().values():
        # A whole model whose record is damaged is for `pull` to mend.
        if leftover.owner not in leftover.paths or not (leftover.owner / store.RECORD).exists():
            yield leftover
    for folder in store.children(paths.engines_dir()):
        if folder.name.endswith(engines.UNFINISHED):
            yield Leftover("an unfinished build", (folder,), folder.with_suffix(""))
        elif not folder.name.startswith("."):
            with suppress(records.NewerFormatError):
                engine = engines.in_folder(folder)
                if engine is None:
                    yield Leftover("a damaged engine", (folder,), folder)
                elif engines.is_stale(engine, key_of):
                    what = f"an outdated {engine.target.backend} engine of {engine.target.model}"
                    yield Leftover(what, (folder / engines.RECORD, folder), folder)


def remove_leftover(leftover: Leftover, key_of: KeyOf) -> int:
    """Raises `BusyError` for work that is still going on."""
    with _unless_busy(leftover.owner, leftover.what):
        return sum(map(_delete, leftover.paths)) if leftover in leftovers(key_of) else 0  # it may just have finished


def remove_unused_caches() -> int | None:
    """Compiled kernels and marks of checked files that belong to nothing installed. `None` if there are none."""
    built = engines.installed()
    used = {engines.kernel_cache(engine.key) for engine in built}
    owners: list[store.Model | Engine] = [*store.installed(), *built]
    used.update(receipt for each in owners for receipt in records.receipts(each.folder, each.files))
    caches = store.children(paths.receipts_dir())
    if not any(paths.engines_dir().glob(f"*{engines.UNFINISHED}")):  # a build may be compiling them
        caches += store.children(paths.kernels_dir())
    unused = [path for path in caches if path not in used]
    return sum(map(_delete, unused)) if unused else None
