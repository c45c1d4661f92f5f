import re
from dataclasses import replace

import gguf
import pytest
from safetensors.numpy import load_file

from tests.models.samples import build
from tests.tiny import tiny_folder
from tests.tiny.converted import write_converted
from vlmchat.backends import memory, registry
from vlmchat.families import families, open_family
from vlmchat.machine import Gpu
from vlmchat.models import catalogue, names, store
from vlmchat.provision import fit

GB = 10**9
CPU = [("onnx", "cpu")]
BIG = "qwen3.8-27b-q4", "qwen3.6-35b-a3b-q4"
KERNELS = [("cpu", "cpu"), *CPU]
GPU = [("cuda", "cuda"), ("transformers", "cuda"), *KERNELS]


def room(ram=16, cores=8, gpu=0, disk=500):
    cards = (Gpu(0, "card", int(gpu * 2**30), int(gpu * 2**30), (8, 9), "580"),) if gpu else ()
    return fit.Room(disk * GB, ram * GB, ram * GB, cards, cores)


@pytest.mark.parametrize(
    ("runtimes", "machine", "best"),
    [
        (CPU, room(ram=1, cores=1), "smolvlm-256m"),
        (CPU, room(ram=8, cores=2), "smolvlm-500m"),
        (CPU, room(ram=8, cores=4), "internvl3-1b"),
        (CPU, room(ram=4, cores=16), "internvl3-1b"),
        (CPU, room(ram=16, cores=8), "qwen3-vl-2b"),
        (CPU, room(ram=512, cores=16), "qwen3-vl-4b"),
        (CPU, room(cores=2, gpu=24), "smolvlm-500m"),
        (KERNELS, room(ram=4, cores=4), "qwen3.5-0.8b-q4"),
        (KERNELS, room(ram=8, cores=8), "qwen3.5-2b-q4"),
        (KERNELS, room(ram=8, cores=16), "qwen3.5-4b-q4"),
        (GPU, room(gpu=4), "qwen3.5-2b-q4"),
        (GPU, room(gpu=8), "qwen3.5-4b-q4"),
        (GPU, room(gpu=12, ram=64), "qwen3.5-9b-q4"),
        (GPU, room(gpu=16), "qwen3.5-9b-q4"),
        (GPU, room(gpu=16, ram=32), "qwen3.6-35b-a3b-q4"),
        (GPU, room(gpu=24), "qwen3.8-27b-q4"),
        (GPU, room(gpu=80, disk=20), "qwen3.5-9b-q4"),
        (GPU[1:], room(gpu=24), "qwen3-vl-8b"),
        ([], room(), "smolvlm-256m"),
    ],
)
def test_the_recommendation_suits_memory_cores_disk_and_back_ends(runtimes, machine, best):
    assert fit.recommend(runtimes, machine).name == best


@pytest.mark.parametrize(("gpu", "weights"), [(24, "full"), (12, "8bit"), (8, "4bit")])
def test_auto_takes_the_most_exact_weights_that_fit(gpu, weights):
    verdict = fit.judge(catalogue.find("llava-1.5-7b"), GPU, room(gpu=gpu))
    assert (verdict.fits, verdict.weights) == (True, weights)


@pytest.mark.parametrize(
    ("name", "runtimes", "machine", "reason"),
    [
        ("qwen3-vl-32b", GPU, room(gpu=8), r"about 2\d GB of GPU memory with 4bit weights, and there is 8.6 GB"),
        ("qwen3-vl-8b", CPU, room(ram=8), r"about 1\d GB of RAM with 8bit weights, and there is 8.0 GB"),
        ("qwen3-vl-2b", CPU, room(disk=5), r"about 6.7 GB of disk, and 5.0 GB is free"),
        ("deplot", CPU, room(), "transformers back end, which is not available"),
    ],
)
def test_a_model_that_does_not_fit_gets_the_numbers(name, runtimes, machine, reason):
    verdict = fit.judge(catalogue.find(name), runtimes, machine)
    assert not verdict.fits and re.search(reason, verdict.reason)


def on_a_card(name, gpu, ram=64, **changes):
    """The verdict on a catalogue model, with changes to its shape."""
    entry = catalogue.find(name)
    return fit.judge(replace(entry, shape=replace(entry.shape, **changes)), GPU, room(gpu=gpu, ram=ram))


Q8 = {"quantized_bytes": 10 * GB, "narrow": False}


@pytest.mark.parametrize(
    ("name", "gpu", "changes", "expected"),
    [
        ("qwen3.8-27b-q4", 80, {}, "8bit"),
        ("qwen3.8-27b-q4", 24, {}, "8bit"),
        ("qwen3.8-27b-q4", 16, {}, "8bit offloads slow"),
        ("qwen3.8-27b-q4", 12, {}, None),
        ("qwen3.6-35b-a3b-q4", 16, {}, "8bit offloads"),
        ("qwen3.6-35b-a3b-q4", 8, {}, "8bit offloads slow"),
        ("qwen3.6-35b-a3b-q4", 8, {"ram": 16}, None),
        ("qwen3.6-35b-a3b-q4", 4, {}, None),
        ("gemma4-e2b-q4", 5, {}, "8bit"),
        ("qwen3.5-9b-q4", 80, Q8, "8bit"),
        ("qwen3.5-9b-q4", 10, Q8, "8bit offloads slow"),
        ("qwen3.5-9b-q4", 8.5, Q8, "4bit"),
        ("qwen3-vl-8b", 10, {}, "4bit"),
        ("qwen3-vl-8b", 7, {}, "4bit offloads slow"),
    ],
)
def test_what_a_card_cannot_hold_stays_in_ram_within_limits(name, gpu, changes, expected):
    verdict = on_a_card(name, gpu, **changes)
    told = verdict.weights + " offloads" * verdict.offloads + " slow" * verdict.slow
    assert (told if verdict.fits else None) == expected
    assert ("stay in RAM" in verdict.reason) == verdict.offloads


def test_a_cpu_is_judged_by_the_weights_that_a_token_reads():
    dense, experts = (fit.judge(catalogue.find(name), KERNELS, room(64, 16)) for name in BIG)
    assert dense.fits and dense.slow and experts.fits and not experts.slow
    assert fit.judge(catalogue.find("gemma4-e2b-q4"), KERNELS, room(ram=4)).fits


def test_a_file_of_four_bits_does_not_shrink_for_a_small_machine():
    verdict = fit.judge(entry := catalogue.find("qwen3.5-0.8b-q4"), KERNELS, room(ram=1))
    assert not verdict.fits and verdict.needs.engine_bytes >= entry.download_bytes


@pytest.mark.parametrize(("kind", "bits"), [(None, 0), ("Q8_0", 8.5), ("Q4_0", 4.5), ("MXFP4", 5.5)])
def test_a_ggufs_header_gives_the_size_that_its_engine_will_have(kind, bits, tmp_path):
    family = open_family(write_converted("qwen3_5", tmp_path, kind and gguf.GGMLQuantizationType[kind]))
    shape, counts = memory.shape_of(family, "cpu"), family.checkpoint.weights_by_bits()
    assert set(counts) == {32, bits or 32} and shape.narrow == (0 < bits < 8)
    assert shape.quantized_bytes == (int(4 * counts[32] + bits / 8 * counts[bits]) if kind else 0)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_the_config_tells_how_many_weights_are_idle(name):
    family, stored = open_family(tiny_folder(name)), load_file(tiny_folder(name) / "model.safetensors")
    layer, total = family.decoder.blocks[0].ffn, sum(stored[key].size for key in stored if ".experts." in key)
    assert memory.shape_of(family, "cpu").idle_parameters == total * (layer.count - layer.top_k) // layer.count > 0


def test_weights_that_fit_are_refused_when_the_largest_picture_does_not(monkeypatch):
    family = open_family(tiny_folder("smolvlm"))
    low, high = (fit.assess(family, CPU[0], "auto", detail).needs.ram_bytes for detail in ("low", "high"))
    monkeypatch.setattr(fit.Room, "here", lambda: replace(room(), ram_bytes=(low + high) // 2, free_ram_bytes=1000))
    notices = []
    fit.require(family, *CPU[0], "auto", notices.append, detail="low")
    assert "1.0 kB is free" in notices[0].text
    with pytest.raises(fit.TooBigError, match="--force"):
        fit.require(family, *CPU[0], "auto", detail="high")


def test_an_engine_that_is_built_needs_no_more_disk(monkeypatch):
    model = store.require(str(tiny_folder("smolvlm")))
    monkeypatch.setattr(fit.Room, "here", lambda: room(disk=0))
    assert not fit.assess(open_family(model.folder), CPU[0], "auto").fits
    build(model)
    assert fit.assess(open_family(model.folder), CPU[0], "auto").fits


def test_the_starters_files_give_the_catalogues_shape(starter_folder):
    shape = memory.shape_of(open_family(starter_folder), "cuda")
    listed = catalogue.find(catalogue.STARTER).shape
    assert shape.parameters == pytest.approx(listed.parameters, rel=0.01)
    assert replace(shape, parameters=listed.parameters) == listed


def test_the_catalogue_has_every_family():
    listed = {families().get(entry.model_type) for entry in catalogue.entries()}
    assert set(families().values()) <= listed


def test_each_entry_is_consistent():
    for entry in catalogue.entries():
        assert names.parse(entry.name).id == entry.hub_id and names.parse(entry.hub_id).name == entry.name
        assert set(entry.backends) <= set(registry.ORDER)
        width = round(entry.download_bytes / entry.shape.parameters, 1)
        assert entry.shape.narrow == (":" in entry.hub_id), entry.name
        assert 0.6 <= width <= 0.9 if ":" in entry.hub_id else width in (2, 4), entry.name
        assert entry.shape.quantized_bytes == (entry.download_bytes if ":" in entry.hub_id else 0), entry.name
        family = families().get(entry.model_type)
        for name in ("onnx", "cpu", "cuda"):
            runs = family is not None and not registry.backend(name).unsupported(object.__new__(family))
            assert (name in entry.backends) == runs, f"{entry.name} on {name}"
        assert entry.keeps_history == (family is None or family.keeps_history), entry.name


def test_the_order_of_merit_follows_the_published_scores():
    scored = sorted((entry.merit, entry.score) for entry in catalogue.entries() if entry.score)
    assert len(scored) >= 5 and [score for _, score in scored] == sorted(score for _, score in scored)
