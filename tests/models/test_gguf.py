"""GGUF models: which files are fetched, and those that are on the disk already."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from tests.families.test_gguf import write_for_ollama
from tests.hub import drop, status
from tests.models.samples import ID, contents, flip, ignore, noise, pull, write_folder
from tests.models.test_commands import listed, run
from tests.tiny.converted import write_converted, write_gguf
from vlmchat.errors import InputError, VlmchatError
from vlmchat.models import cleanup, external, gguf, store, transfer
from vlmchat.request import ModelOptions
from vlmchat.tui.models.survey import survey

NAMES = [
    "README.md",
    "config.json",
    "imatrix_unsloth.gguf",
    "Seer-4B-Q4_K_M.gguf",
    "Seer-4B-UD-Q4_K_M.gguf",
    "Seer-4B-UD-Q5_K_XL.gguf",
    "Seer-4B-Q4_0.gguf",
    "MTP/mtp-Seer-4B-Q4_0.gguf",
    "BF16/Seer-4B-BF16-00001-of-00002.gguf",
    "BF16/Seer-4B-BF16-00002-of-00002.gguf",
    "Seer-4B.f16.gguf",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "dflash-Seer-4B-Q4_K_M.gguf",
]
FILES = {name: noise(index, 5000) for index, name in enumerate(NAMES)}


def flat(*paths):
    return {Path(path).name: FILES[path] for path in ("README.md", *paths, "mmproj-F16.gguf")}


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", [3]),
        (":q4_k_m", [3]),
        (":latest", [3]),
        (":Seer-4B-Q4_0.gguf", [6]),
        (":UD-Q4_K_M", [4]),
        (":Q5_K_XL", [5]),
        (":Q4_0", [6]),
        (":BF16", [8, 9]),
        (":F16", [10]),
    ],
)
def test_a_tag_fetches_its_files_and_one_mmproj_and_nothing_else(hub, tag, chosen):
    hub.publish(ID, FILES)
    model = pull(ID + tag)
    assert contents(model.folder) == flat(*(NAMES[index] for index in chosen))
    assert hub.fetched() == set(contents(model.folder))
    assert store.find(ID + tag.upper()) == model


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (NAMES, "Q4", "no Q4 model. Name one of BF16, F16, Q4_0, Q4_K_M, UD-Q4_K_M, UD-Q5_K_XL"),
        (NAMES, "K_M", "no K_M model"),
        (NAMES[:11], "Q4_0", "no mmproj file, so its model cannot read pictures"),
        (NAMES[:9] + NAMES[11:], "BF16", "1 of the 2 files"),
        (["a-2B-Q8_0.gguf", "a-4B-Q8_0.gguf", "mmproj.gguf"], "Q8_0", "more than one .* a-2B-Q8_0, a-4B-Q8_0"),
        (["config.json", "model.safetensors"], "Q8_0", "no GGUF model. Leave out :Q8_0"),
    ],
)
def test_a_tag_that_names_no_whole_model_is_refused_before_any_download(hub, names, tag, message):
    hub.publish(ID, dict.fromkeys(names, b"x"))
    with pytest.raises(InputError, match=message):
        pull(f"{ID}:{tag}")
    assert not hub.fetched() and not cleanup.partial_downloads()


def test_a_tag_may_stand_in_the_middle_of_a_name_as_in_googles():
    names = ["gemma-4-E2B_q4_0-it.gguf", "gemma-4-E2B-it-mmproj.gguf"]
    assert gguf.choose([*names, "gemma-4-E2B_q8_0-it.gguf"], "Q4_0", ID) == names


@pytest.mark.parametrize(("end", "chosen"), [("blob/main/" + NAMES[4], [4]), (f"resolve/main/{NAMES[9]}?x=1", [8, 9])])
def test_the_address_of_a_file_names_its_model(hub, end, chosen):
    hub.publish(ID, FILES)
    assert contents(pull(f"https://huggingface.co/{ID}/{end}").folder) == flat(*(NAMES[index] for index in chosen))


def test_of_several_sizes_each_gets_its_own_projector():
    names = [
        "a-2B-Q8_0.gguf",
        "a-4B-Q8_0.gguf",
        "mmproj-a-2B-f16.gguf",
        "mmproj-a-4B-Q8_0.gguf",
        "mmproj-a-4B-f16.gguf",
    ]
    assert gguf.choose(names, "a-4B-Q8_0", ID) == ["a-4B-Q8_0.gguf", "mmproj-a-4B-f16.gguf"]


def test_a_split_in_a_subfolder_resumes_and_is_mended_and_quantizations_share_their_mmproj(hub):
    hub.publish(ID, FILES)
    hub.fail(NAMES[9], drop(1000), status(403))
    with pytest.raises(VlmchatError, match="403"):
        pull(f"{ID}:BF16")
    model = pull(f"{ID}:BF16")
    assert hub.sent(NAMES[9]) == 5000
    flip(model.folder / Path(NAMES[8]).name)
    assert contents(pull(f"{ID}:BF16", verify=True).folder) == flat(*NAMES[8:10])
    other = pull(f"{ID}:Q4_0")
    assert hub.sent("mmproj-F16.gguf") == 5000
    cleanup.remove_model(f"{ID}:BF16")
    assert store.installed() == [other] and contents(other.folder) == flat(NAMES[6])


def test_the_check_sees_the_headers_before_the_weights_come_and_no_byte_comes_twice(hub, monkeypatch):
    hub.publish(ID, FILES)
    monkeypatch.setattr(transfer, "HEADER_BYTES", 100)

    def refuse(folder):
        assert contents(folder) == {name: FILES[name][:100] + bytes(4900) for name in (NAMES[3], "mmproj-F16.gguf")}
        raise InputError(f"{folder} is too big.")

    with pytest.raises(InputError, match=f"^{ID} is too big"):
        pull(check=refuse)
    assert not cleanup.partial_downloads()
    hub.requests.clear()
    assert contents(pull(check=ignore).folder) == flat(NAMES[3])
    assert hub.sent(NAMES[3]) == 5000


def test_a_gguf_in_the_hugging_face_cache_needs_no_network(hub):
    root = Path(constants.HF_HUB_CACHE, "models--acme--seer")
    write_folder(root / "refs", {"main": b"1" * 40})
    for name in (*NAMES[8:10], "mmproj-F16.gguf"):
        blob, link = hashlib.sha256(FILES[name]).hexdigest(), root / "snapshots" / ("1" * 40) / name
        write_folder(link.parent, {})
        link.symlink_to(write_folder(root / "blobs", {blob: FILES[name]}) / blob)
    assert contents(pull(f"{ID}:BF16", offline=True).folder) | {"README.md": FILES["README.md"]} == flat(*NAMES[8:10])


def put_in_ollama(place, **layers):
    root = Path(os.environ["OLLAMA_MODELS"])
    digests = {kind: hashlib.sha256(content).hexdigest() for kind, content in layers.items()}
    write_folder(root / "blobs", {f"sha256-{digests[kind]}": content for kind, content in layers.items()})
    described = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digests[kind]}"} for kind in layers
    ]
    manifest = root / "manifests" / place
    write_folder(manifest.parent, {manifest.name: json.dumps({"layers": described}).encode()})


def test_other_programs_vision_models_are_found_where_they_keep_them(tmp_path, monkeypatch):
    monkeypatch.delenv("VLMCHAT_LM_STUDIO")
    monkeypatch.setenv("HOME", str(tmp_path))
    write_folder(tmp_path, {".lmstudio-home-pointer": f"{tmp_path}/moved\n".encode()})
    write_folder(tmp_path / "moved", {"settings.json": json.dumps({"downloadsFolder": f"{tmp_path}/disk"}).encode()})
    write_folder(tmp_path / "disk/acme/seer-GGUF", flat(*NAMES[8:10]))
    write_folder(tmp_path / "disk/acme/text-GGUF", {"text-Q8_0.gguf": b""})
    put_in_ollama("registry.ollama.ai/library/seer/latest", model=b"1", projector=b"2")
    put_in_ollama("registry.ollama.ai/library/text/7b", model=b"GGUF llama.block_count")
    put_in_ollama("registry.ollama.ai/library/own/4b", model=b"GGUF gemma3.vision.block_count")
    put_in_ollama("hf.co/acme/tuned/Q8_0", model=b"1", projector=b"2", adapter=b"3")
    write_folder(Path(os.environ["OLLAMA_MODELS"], "manifests/a/b/c"), {"broken": b"{"})
    assert {each.name: bool(each.problem) for each in external.listed()} == {
        "lmstudio:acme/Seer-4B-BF16": False,
        "ollama:seer:latest": False,
        "ollama:own:4b": False,
        "ollama:hf.co/acme/tuned:Q8_0": True,
    }
    assert contents(store.find("ollama:seer").folder) == {"model.gguf": b"1", "mmproj.gguf": b"2"}
    with pytest.raises(InputError, match="LoRA adapter"):
        store.find("ollama:hf.co/acme/tuned:Q8_0")


def test_a_newer_ollama_lists_one_manifest_for_each_runner(tmp_path):
    root = Path(os.environ["OLLAMA_MODELS"])

    def blob(content, kind=""):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        write_folder(root / "blobs", {f"sha256-{(digest := hashlib.sha256(content).hexdigest())}": content})
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    folder = write_converted("smolvlm", tmp_path / "parts", split_max_tensors=8).parent
    kinds = {file: "projector" if "mmproj" in file.name else "model" for file in sorted(folder.iterdir())}
    own = blob({"layers": [blob(file.read_bytes(), kind) for file, kind in kinds.items()]})
    listing = blob({"manifests": [{"digest": "sha256:" + "0" * 64, "runner": "mlx"}, own | {"runner": "ggml"}]})
    link = write_folder(root / "manifests-v2/ollama.com/library/seer", {}) / "4b"
    link.symlink_to("../../../../blobs/" + listing["digest"].replace(":", "-"))
    put_in_ollama("registry.ollama.ai/library/seer/4b", model=b"older", projector=b"2")
    assert {name: row["state"] for name, row in listed().items()} == {"ollama:seer:4b": "ready"}
    assert contents(store.find("ollama:seer:4b").folder) == contents(folder)


def test_one_model_is_the_same_by_every_way_of_naming_it(hub, tmp_path):
    model = write_converted("smolvlm", folder := tmp_path / "my models")
    projector = folder / "mmproj.gguf"
    both = {"Seer-Q8_0.gguf": model.read_bytes(), "mmproj-F16.gguf": projector.read_bytes()}
    hub.publish(ID, both)
    studio = write_folder(Path(os.environ["VLMCHAT_LM_STUDIO"], "acme/seer"), both)
    put_in_ollama("registry.ollama.ai/library/seer/latest", model=model.read_bytes(), projector=projector.read_bytes())
    put_in_ollama("registry.ollama.ai/library/cut/1b", model=model.read_bytes()[:-9], projector=projector.read_bytes())
    write_for_ollama(tmp_path / "blob")
    put_in_ollama("registry.ollama.ai/library/own/4b", model=(tmp_path / "blob").read_bytes())
    run("pull", f"{ID}:Q8_0")
    run("bundle", "export", model, tmp_path / "seer.vlm")
    run("bundle", "import", tmp_path / "seer.vlm", "--no-build")
    others = ["lmstudio:acme/Seer-Q8_0", "ollama:seer:latest"]
    rows = listed()
    assert {name: row["state"] for name, row in rows.items()} == {
        **dict.fromkeys([f"{ID}:Q8_0", "model", "ollama:own:4b", *others], "ready"),
        "ollama:cut:1b": "unsupported",
    }
    assert [rows[name]["store"] for name in others] == ["LM Studio", "Ollama"]
    shown = [json.loads(run("show", name, "--json").stdout) for name in (folder, model, "model", f"{ID}:Q8_0", *others)]
    assert {(each["fits"], each["size_bytes"]) for each in shown} == {(True, sum(map(len, both.values())))}
    screen = {row.name: row.verdict.fits for row in survey(ModelOptions("model"), ()).rows if row.name in rows}
    assert screen == {name: row["state"] == "ready" for name, row in rows.items()}
    cut = json.loads(run("show", "ollama:cut:1b", "--json").stdout)
    assert cut["state"] == "damaged" and "cut short" in cut["fit"]
    run("rm", *others)
    assert contents(studio) == both and listed() == rows


def test_a_model_that_cannot_be_read_is_refused_from_its_header(hub, tmp_path, monkeypatch):
    write_gguf(tmp_path / "text-Q4_K_M.gguf", "mamba", {}, {"token_embd.weight": np.zeros((500, 64), np.float32)})
    hub.publish(ID, contents(tmp_path) | {"mmproj.gguf": b"GGUF"})
    monkeypatch.setattr(transfer, "HEADER_BYTES", 1000)
    assert f"{ID}/text-Q4_K_M.gguf is of type mamba" in run("pull", ID, status=2).stderr
    assert hub.sent("text-Q4_K_M.gguf") == 1000
