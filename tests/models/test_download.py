import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.hub import git_id, stall, xet_hash
from tests.models.samples import ID, SIZE, WEIGHTS, contents, flip, ignore, noise, pull, repository, write_folder
from vlmchat import files
from vlmchat.errors import DamagedModelError, InputError, VlmchatError
from vlmchat.events import Notice, Progress
from vlmchat.models import cleanup, records, store


def index(*shards):
    return json.dumps({"weight_map": {f"layer{n}": shard for n, shard in enumerate(shards)}}).encode()


def without_weights(**more):
    return {name: content for name, content in repository().items() if name != WEIGHTS} | more


def test_only_the_needed_files_are_fetched(hub):
    needless = ["pytorch_model.bin", "consolidated.safetensors", "model.gguf", "model.onnx", "onnx/config.json"]
    needless += ["tf_model.h5", "demo.png", "training_args.bin", "trainer_state.json", ".gitattributes", "modeling.py"]
    hub.publish(ID, repository(**dict.fromkeys(needless, b"x")))
    assert contents(pull().folder) == repository()
    assert hub.fetched() == set(repository())


def test_shards_are_those_that_the_index_names(hub):
    shards = {"model-1-of-2.safetensors": b"one", "model-2-of-2.safetensors": b"two"}
    wanted = without_weights(**shards, **{"model.safetensors.index.json": index(*shards)})
    hub.publish(ID, wanted | {"model-1-of-3.safetensors": b"old", "pytorch_model.bin.index.json": index("a.bin")})
    assert contents(pull().folder) == wanted


def test_bin_weights_are_fetched_when_there_are_no_others(hub):
    wanted = without_weights(**{"pytorch_model.bin": b"pickle", "empty.txt": b""})
    hub.publish(ID, wanted)
    assert contents(pull().folder) == wanted


def test_a_checkpoints_python_comes_only_with_consent(hub):
    hub.publish(ID, repository(**{"modeling.py": b"print()"}))
    model = pull()
    assert model.has_code and not (model.folder / "modeling.py").exists()
    assert (pull(trust_remote_code=True).folder / "modeling.py").read_bytes() == b"print()"
    assert hub.sent(WEIGHTS) == SIZE


def test_a_refused_model_costs_no_weights_and_leaves_nothing(hub, published, home):
    def refuse(folder):
        assert (folder / "config.json").read_bytes() == published["config.json"]
        assert store.weight_bytes(folder) == (SIZE, 0)
        raise InputError("Not this one.")

    with pytest.raises(InputError, match="Not this one"):
        pull(check=refuse)
    assert WEIGHTS not in hub.fetched()
    assert [path.name for path in (home / "models").iterdir()] == [".locks"]


@pytest.mark.parametrize(
    "name", ["../out.json", "/out.json", "..\\out.json", "a/../../out.json", "C:out.json", "nul.txt"]
)
def test_a_listed_name_cannot_leave_the_folder(hub, home, name):
    hub.publish(ID, repository(**{name: b"{}"}))
    assert contents(pull().folder) == repository()
    assert not list(home.rglob("*out.json"))


def test_a_shard_name_cannot_leave_the_folder(hub, home):
    shard = "../../out.safetensors"
    hub.publish(ID, without_weights(**{shard: b"x", "model.safetensors.index.json": index(shard)}))
    with pytest.raises(InputError, match="not one of its files"):
        pull()
    assert not list(home.rglob("out.*"))


def test_a_model_on_disk_needs_no_request(hub, model):
    for name in (ID, ID.upper(), f"{ID}@main", f"{ID}@{model.revision[:8]}", f"https://huggingface.co/{ID}"):
        assert pull(name, verify=True) == model
    assert hub.requests == []


@pytest.mark.parametrize("variable", [False, True])
def test_offline_makes_no_request(hub, published, monkeypatch, variable):
    if variable:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(VlmchatError, match="stay offline"):
        pull(offline=not variable)
    assert hub.requests == []


def test_revisions_stand_side_by_side_and_share_their_weights(hub, model):
    changed = repository(**{"config.json": b"{}"})
    hub.publish(ID, changed, "refs/pr/1")
    other = pull(f"{ID}@refs/pr/1")
    assert contents(other.folder) == changed and WEIGHTS not in hub.fetched()
    assert [each.name for each in store.installed()] == [ID, f"{ID}@refs/pr/1"]


def test_a_new_revision_comes_only_when_asked_for(hub, model):
    commit = hub.publish(ID, repository(1))
    assert pull() == model
    newer = pull(update=True)
    assert (newer.revision, contents(newer.folder)) == (commit, repository(1))
    assert not model.folder.exists()


@pytest.mark.parametrize("harm", [os.unlink, flip, lambda path: os.truncate(path, 10)])
def test_a_damaged_file_is_named_and_fetched_again(hub, model, published, harm):
    hub.publish(ID, repository(1))
    harm(model.folder / WEIGHTS)
    with pytest.raises(DamagedModelError, match=WEIGHTS):
        pull(offline=True)
    events = []
    assert contents(pull(report=events.append).folder) == published
    assert hub.fetched() == {WEIGHTS}
    assert any(isinstance(event, Notice) and WEIGHTS in event.text for event in events)


def test_updating_a_damaged_model_needs_nothing_of_its_old_revision(hub, model):
    flip(model.folder / WEIGHTS)
    hub.commits.clear()
    hub.publish(ID, repository(1))
    assert contents(pull(update=True).folder) == repository(1)


def test_damage_that_keeps_size_and_time_is_found_by_verifying(model, published):
    path = model.folder / WEIGHTS
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DamagedModelError, match=WEIGHTS):
        store.verify(model, ignore)
    assert contents(pull(verify=True).folder) == published


def test_a_copied_store_is_read_once_and_not_at_every_start(model, monkeypatch):
    monkeypatch.setattr(records, "_SLOW_TO_HASH_BYTES", SIZE - 1)
    os.utime(model.folder / WEIGHTS, (1, 1))
    first, second = [], []
    pull(report=first.append)
    pull(report=second.append)
    assert {event.stage for event in first} == {"verify"} and second == []
    flip(model.folder / WEIGHTS)
    assert store.damaged(model, ignore) == [WEIGHTS], "having been read once does not vouch for later changes"


def test_nor_are_its_small_files_read_for_every_question(model, monkeypatch):
    os.utime(model.folder / "config.json", (1, 1))
    pull()
    monkeypatch.setattr(records, "matches", lambda *_: pytest.fail("a file that was checked is read again"))
    pull()


def test_a_damaged_record_costs_no_second_download(hub, model):
    (model.folder.parent / store.RECORD).write_text("{")
    assert store.installed() == list(cleanup.leftovers(ignore)) == []
    assert pull() == model and hub.fetched() == set()


def test_a_newer_record_is_refused_untouched(model):
    (model.folder.parent / store.RECORD).write_text('{"format": 2}')
    before = contents(model.folder.parent)
    for action in (pull, lambda: cleanup.remove_model(ID)):
        with pytest.raises(records.NewerFormatError):
            action()
    assert list(cleanup.leftovers(ignore)) == [] and contents(model.folder.parent) == before


def test_too_little_disk_is_found_before_the_weights(hub, published, monkeypatch):
    monkeypatch.setattr(files, "free_bytes", lambda folder: 100_000)
    with pytest.raises(files.DiskError, match=r"needs 300 kB .* 100 kB is free"):
        pull()
    assert WEIGHTS not in hub.fetched()


def test_two_pulls_at_once_download_once(hub, published):
    hub.fail(WEIGHTS, stall(1000))
    queued = threading.Event()

    def report(event):
        if isinstance(event, Progress) and event.stage == "queue":
            queued.set()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(pull)
        hub.stalled.wait()
        second = pool.submit(pull, report=report)
        queued.wait()
        hub.release.set()
    assert first.result() == second.result() and contents(first.result().folder) == published
    assert sum(seen.path.endswith(WEIGHTS) for seen in hub.requests) == 1


def fill_cache(commit, cached):

    root = Path(constants.HF_HUB_CACHE, "models--acme--seer")
    write_folder(root / "refs", {"main": commit.encode()})
    snapshot = write_folder(root / "snapshots" / commit, {})
    for name, content in cached.items():
        blob = hashlib.sha256(content).hexdigest() if name == WEIGHTS else git_id(content)
        (snapshot / name).symlink_to(write_folder(root / "blobs", {blob: content}) / blob)
    return snapshot


def test_a_whole_model_in_the_hugging_face_cache_needs_no_copy_and_no_network(hub, published):
    snapshot = fill_cache(hub.branches[ID, "main"], published)
    model = pull(offline=True)
    assert contents(model.folder) == published and (model.folder / WEIGHTS).samefile(snapshot / WEIGHTS)
    assert cleanup.remove_model(ID) < 5000
    assert contents(snapshot) == published and hub.requests == []


def test_a_blob_in_the_caches_shared_store_is_known_by_its_checksum_not_its_xet_hash(hub, published):
    snapshot = fill_cache(hub.branches[ID, "main"], published)
    blob, name = (snapshot / WEIGHTS).readlink(), xet_hash(published[WEIGHTS])
    shared = blob.rename(write_folder(Path(constants.HF_HUB_CACHE, "blobs", name[:2]), {}) / name)
    blob.symlink_to(shared)
    model = pull(offline=True)
    assert (model.folder / WEIGHTS).samefile(shared) and model.files[WEIGHTS].checksum == blob.name


def test_weights_in_the_cache_are_reused_when_the_rest_is_missing(hub, published):
    snapshot = fill_cache("0" * 40, {WEIGHTS: published[WEIGHTS]})
    assert (pull().folder / WEIGHTS).samefile(snapshot / WEIGHTS)
    assert hub.fetched() == set(published) - {WEIGHTS}


def test_a_damaged_file_in_the_cache_is_neither_used_nor_changed(hub, published):
    snapshot = fill_cache(hub.branches[ID, "main"], published)
    (snapshot / WEIGHTS).write_bytes(noise(5))
    assert contents(pull().folder) == published
    assert (snapshot / WEIGHTS).read_bytes() == noise(5)


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMCHAT_MODELS", str(tmp_path / "shared"))
    return tmp_path / "shared"


def test_a_shared_store_takes_new_models_unless_it_is_read_only(hub, published, shared, read_only, home):
    assert pull().folder.is_relative_to(shared)
    read_only(shared)
    hub.publish("acme/other", repository(1))
    assert pull("acme/other").folder.is_relative_to(home)
    assert [model.name for model in store.installed()] == [ID, "acme/other"]
    with pytest.raises(files.DiskError, match="shared store"):
        cleanup.remove_model(ID)


def test_damage_in_a_read_only_store_is_mended_in_the_users_own(hub, published, shared, read_only, home):
    flip(pull().folder / "config.json")
    read_only(shared)
    hub.requests.clear()
    before = contents(shared)
    model = pull()
    assert model.folder.is_relative_to(home) and contents(model.folder) == published
    assert hub.fetched() == {"config.json"} and contents(shared) == before
    assert store.find(ID) == model
