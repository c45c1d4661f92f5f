import os

import pytest

from tests.models.samples import (
    ID,
    KEY,
    WEIGHTS,
    build,
    contents,
    flip,
    ignore,
    pull,
    repository,
    target_of,
    write_folder,
)
from vlmchat import paths, settings
from vlmchat.errors import InputError
from vlmchat.models import cleanup, engines, names, records, store


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "my model [v2]", repository())


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("SmolVLM-256M", "smolvlm-256m"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct@main", "smolvlm-256m"),
        ("smolvlm-256m@v2", "smolvlm-256m@v2"),
        ("hf.co/Acme/Seer_1.5", "Acme/Seer_1.5"),
    ],
)
def test_a_model_has_one_name_however_it_is_spelt(spelling, name):
    assert names.parse(spelling).name == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smolvlm-265m", "Did you mean smolvlm-256m"),
        ("llava", "Did you mean llava-1.5-7b"),
        ("./nowhere", "no folder ./nowhere"),
        ("../../x/y", "no folder"),
        ("~nobody-at-all/x", "no folder"),
        ("a/b/c", "no model called"),
        ("", "no model called"),
        ("x" * 5000, "no model called"),
        ("nul\0", "no model called"),
        (".", "has no config.json"),
        ("weights", "has no config.json"),
        ("weights/model.onnx", "is a file"),
        ("weights/model.gguf", "no file weights/model.gguf"),
        ("ollama:llava", "Ollama's store has no vision model llava"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_wrong_name_is_explained_without_the_network(hub, tmp_path, monkeypatch, name, message):
    write_folder(tmp_path / "weights", {"model.onnx": b""})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        pull(name)
    assert hub.requests == []


def test_a_local_folder_is_used_where_it_is(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = pull(folder.name)
    assert (model.name, model.folder, model.licence) == (str(folder), folder, "mit")
    assert contents(folder) == repository() and store.installed() == []


def test_a_local_folder_without_weights_is_refused(folder):
    (folder / WEIGHTS).unlink()
    with pytest.raises(InputError, match="no safetensors"):
        pull(str(folder))


def test_a_local_folders_revision_follows_its_weights_and_not_its_notes(folder):
    first = store.find(str(folder)).revision
    write_folder(folder, {"README.md": b"Edited.", ".DS_Store": b"x"})
    assert store.find(str(folder)).revision == first
    before = (folder / WEIGHTS).stat()
    (folder / WEIGHTS).write_bytes(repository(1)[WEIGHTS])
    os.utime(folder / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert store.find(str(folder)).revision != first


def test_removing_a_local_folder_keeps_its_files(folder):
    model = store.require(str(folder))
    store.remember(model)
    build(model)
    assert store.installed() == [model]
    cleanup.remove_model(str(folder))
    assert store.installed() == engines.installed() == []
    assert contents(folder) == repository()


def test_removing_a_model_takes_its_engines_and_its_place_as_default(hub, model):
    hub.publish("acme/other", repository(1))
    kept = build(pull("acme/other"))
    build(model)
    settings.update(model=ID.upper())
    assert cleanup.remove_model(ID) > 305_000
    assert [each.name for each in store.installed()] == ["acme/other"]
    assert [engine.folder for engine in engines.installed()] == [kept]
    assert settings.load().model == ""
    with pytest.raises(InputError, match="not installed"):
        cleanup.remove_model(ID)


def test_an_engine_exists_only_once_its_build_has_finished(model):
    target = target_of(model)
    with pytest.raises(RuntimeError), engines.building(target, KEY) as folder:
        (folder / "first step").write_text("done")
        raise RuntimeError
    assert engines.find(target, KEY) is None and engines.installed() == []
    with engines.building(target, KEY) as folder:
        assert (folder / "first step").read_text() == "done"
        assert engines.find(target, KEY) is None
    assert (engines.find(target, KEY) / "first step").exists()
    with engines.building(target, KEY) as folder:
        assert folder is None


@pytest.mark.parametrize(
    "change",
    [{"revision": "1" * 40}, {"backend": "cuda"}, {"device": "cuda"}, {"weights": "full"}, {"tensor_parallel": 2}],
)
def test_an_engine_serves_only_its_own_target(model, change):
    build(model)
    assert engines.find(target_of(model, **change), KEY) is None
    assert engines.find(target_of(model), {"recipe": "2"}) is None


def test_an_engine_does_not_depend_on_a_path_or_a_cards_number(model):
    assert build(model, device="cuda") == engines.find(target_of(model, device="cuda:1", folder="/elsewhere"), KEY)


@pytest.mark.parametrize("harm", [os.unlink, flip, lambda path: os.truncate(path, 10)])
def test_a_damaged_engine_is_noticed_and_built_again(model, harm):
    folder = build(model)
    sound = (folder / "vision/graph.bin").read_bytes()
    harm(folder / "vision/graph.bin")
    notices = []
    assert engines.find(target_of(model), KEY, notices.append) is None
    assert "vision/graph.bin" in notices[0].text
    assert (build(model) / "vision/graph.bin").read_bytes() == sound


def test_only_what_would_never_be_used_again_is_left_over(hub, model, home):
    build(model, {"recipe": "0"})
    current = build(model)
    build(model, revision="1" * 40)
    with pytest.raises(RuntimeError), engines.building(target_of(model, weights="full"), KEY):
        raise RuntimeError
    write_folder(home / "models" / "somebody's notes", {"notes.txt": b"Keep."})
    found = list(cleanup.leftovers(lambda target: KEY))
    assert sorted(each.what for each in found) == [*[f"an outdated onnx engine of {ID}"] * 2, "an unfinished build"]
    for leftover in found:
        cleanup.remove_leftover(leftover, lambda target: KEY)
    assert [path for path in (home / "engines").iterdir() if path.name != ".locks"] == [current]
    assert contents(model.folder) == repository()


def test_a_build_in_progress_is_not_removed(model):
    with engines.building(target_of(model), KEY) as folder:
        (leftover,) = cleanup.leftovers(lambda target: KEY)
        with pytest.raises(cleanup.BusyError):
            cleanup.remove_leftover(leftover, lambda target: KEY)
        assert folder.exists()


def test_caches_go_when_nothing_installed_uses_them(model, monkeypatch):
    build(model)
    current = write_folder(engines.kernel_cache(KEY), {"matvec.cubin": b"new"})
    write_folder(engines.kernel_cache({"recipe": "0"}), {"matvec.cubin": b"older"})
    for copied_at in (1, 2):
        os.utime(model.folder / WEIGHTS, (copied_at, copied_at))
        assert store.damaged(model, ignore) == []
    receipts = len(list(paths.receipts_dir().iterdir()))
    with engines.building(target_of(model, weights="full"), KEY):
        assert cleanup.remove_unused_caches() == 0
    assert cleanup.remove_unused_caches() == len(b"older")
    assert cleanup.remove_unused_caches() is None
    assert list(paths.kernels_dir().iterdir()) == [current]
    assert len(list(paths.receipts_dir().iterdir())) == receipts - 1
    monkeypatch.setattr(records, "matches", lambda *_: pytest.fail("a file that was checked is read again"))
    assert store.damaged(model, ignore) == []
    cleanup.remove_model(ID)
    cleanup.remove_unused_caches()
    assert [*paths.kernels_dir().iterdir(), *paths.receipts_dir().iterdir()] == []
