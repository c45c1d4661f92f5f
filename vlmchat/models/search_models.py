"""The small ONNX models that read and search documents. Each is fetched when first needed, and both are Apache-2.0."""

from contextlib import closing
from pathlib import Path

from vlmchat import files, paths
from vlmchat.errors import VlmchatError
from vlmchat.events import Report
from vlmchat.models import download
from vlmchat.models.names import Reference

Files = tuple[tuple[str, str], ...]
"""Hub ids, and paths in them."""

_FOLDER = ".search"
_DETECTOR, _RECOGNISER = "PaddlePaddle/PP-OCRv6_small_det_onnx", "PaddlePaddle/PP-OCRv6_small_rec_onnx"
_MINILM = "Xenova/all-MiniLM-L6-v2"
OCR: Files = (_DETECTOR, "inference.onnx"), (_RECOGNISER, "inference.onnx"), (_RECOGNISER, "inference.yml")
EMBEDDING: Files = (_MINILM, "onnx/model_quantized.onnx"), (_MINILM, "tokenizer.json")


def pull(wanted: Files, report: Report, *, offline: bool) -> list[Path]:
    """The files' places, in order."""
    for store in paths.model_dirs():
        if all(map(Path.is_file, places := _places(wanted, store))):
            return places
    places = _places(wanted, paths.models_dir())
    for (hub_id, name), path in zip(wanted, places, strict=True):
        if not path.is_file():
            _fetch(Reference(hub_id), name, path, report, offline or download.hub_is_off())
    return places


def _fetch(reference: Reference, name: str, path: Path, report: Report, offline: bool) -> None:
    from vlmchat.models.fetcher import Fetcher  # imports the HTTP stack

    fetcher = Fetcher(reference, report, offline)
    commit, listing = fetcher.hub.listing(reference)
    if (record := listing.get(name)) is None:
        raise VlmchatError(f"{reference.id} no longer has {name}.", "Update vlmchat.")
    fetcher.meter.total, digest = record.size, record.digest()
    with (
        files.replacing(path) as file,
        closing(fetcher.hub.content(reference, commit, name, record, 0, record.size)) as chunks,
    ):
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
            fetcher.meter.advance(len(chunk))
        if digest.hexdigest() != record.checksum:
            raise VlmchatError(f"{name} of {reference.id} came with the wrong checksum.", "Try again.")


def folder_of(place: Path) -> Path:
    """The folder that holds all these models."""
    return next(parent for parent in place.parents if parent.name == _FOLDER)


def _places(wanted: Files, store: Path) -> list[Path]:
    return [store / _FOLDER / hub_id.partition("/")[2] / name for hub_id, name in wanted]
