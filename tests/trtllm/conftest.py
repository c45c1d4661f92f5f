import os
import subprocess
from functools import cache

import pytest

from tests.tiny import tiny_folder
from tests.trtllm import chats, machine
from vlmchat.backends.trtllm import environment

REAL_PYTHON = os.environ.get("VLMCHAT_TRTLLM_PYTHON")
REAL_SOURCES = environment.venv_dir().parent


@pytest.fixture(scope="session")
def base_python():
    python, version = machine.oldest_python()
    return python, version, machine.cached_packages(version)


@pytest.fixture(scope="session")
def standin(base_python, tmp_path_factory):
    """Gives the interpreter of an environment that holds the stand-in for a release."""
    python, version, packages = base_python

    @cache
    def of(release=environment.RELEASE):
        folder = tmp_path_factory.mktemp("standin")
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        machine.write_standin(folder / f"lib/python{version}/site-packages", packages, release)
        return str(folder / "bin/python")

    return of


@pytest.fixture
def bench(standin, home, tmp_path_factory, monkeypatch):
    """This machine has a GPU and the stand-in. Afterwards, no process of the stand-in's may be left."""
    bench = machine.Bench(tmp_path_factory.mktemp("bench"))
    monkeypatch.setenv("STANDIN_BENCH", str(bench.folder))
    monkeypatch.setenv("CUDA_HOME", str(bench.folder))
    monkeypatch.setenv("PATH", str(bench.folder), prepend=os.pathsep)
    monkeypatch.setenv("VLMCHAT_TRTLLM_PYTHON", standin())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine.write_scripts(environment.source_dir(environment.RELEASE) / "examples")
    yield bench
    machine.until(lambda: all(machine.gone(event["pid"]) for event in bench.events("import")))


@pytest.fixture(params=["stand-in", pytest.param("real", marks=[pytest.mark.trtllm, pytest.mark.timeout(3600)])])
def runtime(request, home):
    """For tests that need nothing of the stand-in's, and so also run against TensorRT-LLM itself."""
    if request.param == "stand-in":
        request.getfixturevalue("bench")
    elif not REAL_PYTHON:
        pytest.skip("VLMCHAT_TRTLLM_PYTHON names no real TensorRT-LLM")
    elif REAL_SOURCES.exists():  # the converter scripts that `vlmchat setup trtllm` has fetched
        (home / "trtllm").symlink_to(REAL_SOURCES)


@pytest.fixture(scope="session")
def engines_by_python(tmp_path_factory):
    return cache(lambda python: tmp_path_factory.mktemp("engine"))


@pytest.fixture
def llava_engine(engines_by_python):
    """Built once, so leave it unchanged. Name this fixture after `bench` or `runtime`."""
    engine = engines_by_python(environment.interpreter())
    if not any(engine.iterdir()):
        chats.build(tiny_folder("llava"), engine)
    return engine


@pytest.fixture
def llava(llava_engine):
    with chats.load(tiny_folder("llava"), llava_engine) as runner:
        yield runner
