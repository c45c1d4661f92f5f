"""Finds a GGUF model's files: the parts of a split one, and the mmproj file that holds its vision encoder."""

import re
from dataclasses import dataclass
from pathlib import Path

from vlmchat.errors import DamagedModelError, InputError, VlmchatError
from vlmchat.families.gguf.header import MAGIC, Header, Stored, read_header
from vlmchat.families.gguf.ollama import as_two_files

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"(?i)mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-")
"""The other GGUF files of a repository: encoders, calibration data and draft models."""
DESIGNS = {
    ("llama", "idefics3"): "idefics3",
    ("llama", "mlp"): "llava",
    **{(decoder, "internvl"): "internvl_chat" for decoder in ("qwen2", "qwen3", "internlm2", "phi3")},
    ("qwen2vl", "qwen2.5vl_merger"): "qwen2_5_vl",
    ("qwen3vl", "qwen3vl_merger"): "qwen3_vl",
    ("qwen3vlmoe", "qwen3vl_merger"): "qwen3_vl_moe",
    ("qwen35", "qwen3vl_merger"): "qwen3_5",
    ("qwen35moe", "qwen3vl_merger"): "qwen3_5_moe",
    ("gemma3", "gemma3"): "gemma3",
    ("gemma4", "gemma4v"): "gemma4",
}
"""The `model_type` for llama.cpp's names of an architecture and a projector."""
_READ = "As GGUF it reads SmolVLM, LLaVA-1.5, InternVL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 and later, Gemma 3 and Gemma 4."


@dataclass(frozen=True)
class Files:
    parts: tuple[Header, ...]
    """The first has the metadata."""
    mmproj: Header

    @property
    def model(self) -> Header:
        return self.parts[0]

    @property
    def architecture(self) -> str:
        return self.model.text("general.architecture")

    @property
    def projector(self) -> str:
        """The oldest files name none, as LLaVA's was the only one."""
        named = self.mmproj.text("clip.projector_type") or self.mmproj.text("clip.vision.projector_type")
        return named or ("mlp" if self.mmproj.metadata.get("clip.has_llava_projector") else "")

    @property
    def model_type(self) -> str:
        return DESIGNS[self.architecture, self.projector]

    @property
    def model_tensors(self) -> dict[str, Stored]:
        return {name: stored for part in self.parts for name, stored in part.tensors.items()}


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".gguf" and path.name[0] != ".")
    except OSError:
        return []


def _is_mmproj(file: Path) -> bool:
    return "mmproj" in file.name.lower()


def is_gguf(path: Path) -> bool:
    """Whether `path` is a GGUF file, or a folder with some and with no `config.json` beside weights of its own."""
    if path.is_dir():
        own = (path / "config.json").exists() and any([*path.glob("*.safetensors*"), *path.glob("*.bin*")])
        return not own and bool(_listed(path))
    try:
        with path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".gguf"
    except OSError:
        return path.suffix.lower() == ".gguf"


def _part(file: Path, number: int) -> Path:
    return file.with_name(_PART.sub(lambda found: f"-{number:05}-of-{found[2]}", file.name))


def _only_model(folder: Path) -> Path:
    files = (file for file in _listed(folder) if not _NOT_A_MODEL.search(file.name))
    models = list(dict.fromkeys(_part(file, 1) for file in files))
    if not models:
        raise InputError(f"{folder} holds GGUF files, but no model.", "Put the model's own GGUF file beside it.")
    if len(models) > 1:
        names = ", ".join(file.name for file in models)
        raise InputError(f"{folder} holds {len(models)} GGUF models: {names}.", "Name one of the files.")
    return models[0]


def _parts(first: Path) -> tuple[Header, ...]:
    named = _PART.search(first.name)
    files = [_part(first, number + 1) for number in range(int(named[2]) if named else 1)]
    if lost := next((file for file in files if not file.exists()), None):
        hint = f"Put all {len(files)} parts of the model in one folder." if named else "Check the path."
        raise DamagedModelError(f"The model file {lost} is missing.", hint)
    parts = tuple(map(read_header, files or [first]))
    for index, part in enumerate(parts):
        place = part.count("split.no", 0, least=0), max(part.count("split.count", 1, least=0), 1)
        if place != (index, len(parts)):
            raise InputError(
                f"{part.file} is part {place[0] + 1} of a model in {place[1]} parts, and its name does not say so.",
                "Keep the parts together, under the names that they were published with.",
            )
    found = len({name for part in parts for name in part.tensors})
    if found != parts[0].count("split.tensors.count", found, least=0):
        raise parts[0].damaged("its parts are not of one model")
    return parts


def _llava_width(mmproj: Header) -> int:
    """Later designs have the same type of projector, with more tiles, layers or norms. Its stated width is CLIP's."""
    tiled = "clip.vision.image_grid_pinpoints" in mmproj.metadata or "model.image_newline" in mmproj.tensors
    own = {name for name in mmproj.tensors if re.fullmatch(r"mm\..*weight|v\.(class_embd|post_ln\.weight)", name)}
    taps = mmproj.all_numbers("clip.vision.feature_layer")
    if tiled or own != {"mm.0.weight", "mm.2.weight", "v.class_embd"} or len(taps) > 1:
        design = "LLaVA-1.6, with its tiles" if tiled else "a relative of LLaVA"
        raise InputError(f"{mmproj.file} is for {design}, which vlmchat does not read.", _READ)
    return mmproj.tensors["mm.2.weight"].shape[0]


def _release(header: Header) -> str:
    """Such as `3.5`. Qwen's releases have the same sizes, but each has an encoder of its own."""
    found = re.findall(r"(?i)qwen[ _-]?(\d\.\d)(?!b)", header.text("general.name"))
    return found[0] if len(found) == 1 else ""


def _check(files: Files) -> None:
    """Raises unless the mmproj is one for this model."""
    model, mmproj, architecture = files.model, files.mmproj, files.architecture
    if not files.projector or not mmproj.metadata.get("clip.has_vision_encoder", True):
        raise InputError(f"{mmproj.file} holds no vision encoder.", "Fetch the mmproj file of this model.")
    if files.projector not in {projector for _, projector in DESIGNS}:
        raise InputError(
            f"{mmproj.file} has a projector of type {files.projector}, which vlmchat does not read.", _READ
        )
    given = _llava_width(mmproj) if files.projector == "mlp" else mmproj.count("clip.vision.projection_dim")
    width, releases = model.count(f"{architecture}.embedding_length"), (_release(mmproj), _release(model))
    taps = sum(bool(re.fullmatch(r"v\.deepstack\.\d+\.fc1\.weight", name)) for name in mmproj.tensors)
    if (architecture, files.projector) not in DESIGNS:
        problem = f"its projector is of type {files.projector}, and the model of type {architecture}"
    elif width != given:
        problem = f"it gives rows of {given} numbers, and the model takes {width}"
    elif taps != model.count(f"{architecture}.n_deepstack_layers", 0, least=0):
        problem = "it is for another generation of Qwen"
    elif all(releases) and releases[0] != releases[1]:
        problem = "it is for Qwen{}, and the model is Qwen{}".format(*releases)
    else:
        return
    raise InputError(
        f"{mmproj.file} does not belong to {model.file.name}: {problem}.",
        "Fetch the mmproj file from the same repository as the model.",
    )


def _with_mmproj(parts: tuple[Header, ...]) -> Files:
    """Of several that fit, those of the model's own name count, and of those the most precise."""
    model = parts[0]
    # Publishers put a split model into a folder of its own, below the mmproj.
    folders = [model.file.parent, model.file.absolute().parent.parent][: len(parts)]
    candidates = next(filter(None, ([*filter(_is_mmproj, _listed(folder))] for folder in folders)), [])
    fitting, errors = [], []
    for candidate in candidates:
        try:
            _check(files := Files(parts, read_header(candidate)))
        except VlmchatError as error:
            errors.append(error)
        else:
            fitting.append(files)
    if errors and not fitting:
        raise errors[0]
    if not fitting:
        raise InputError(
            f"{model.file} holds only a language model, and no mmproj file lies beside it, so it cannot see pictures.",
            "If it is a vision model, put the mmproj-*.gguf from its repository into the same folder.",
        )
    fitting = [each for each in fitting if each.mmproj.text("general.name") == model.text("general.name")] or fitting
    if len({each.mmproj.text("general.name") for each in fitting}) > 1:
        raise InputError(
            f"{' and '.join(each.mmproj.file.name for each in fitting)} could each belong to {model.file.name}.",
            "Put the model and its own mmproj file into a folder by themselves.",
        )
    return max(fitting, key=lambda each: each.mmproj.file.stat().st_size)


def find_files(path: Path) -> Files:
    """For a model file, any part of a split one, or a folder that holds one model."""
    parts = _parts(_only_model(path) if path.is_dir() else _part(path, 1))
    model, architecture = parts[0], parts[0].text("general.architecture")
    if architecture == "clip":
        raise InputError(
            f"{model.file} is an mmproj file, which holds only the vision encoder.", "Name the model's file."
        )
    if any(name.startswith("v.") for part in parts for name in part.tensors):
        model, mmproj = as_two_files(model)
        _check(files := Files((model, *parts[1:]), mmproj))
        return files
    if architecture not in {known for known, _ in DESIGNS}:
        raise InputError(f"{model.file} is of type {architecture or 'unknown'}, which vlmchat does not read.", _READ)
    return _with_mmproj(parts)
