"""Fixtures for tests that go through a real worker: `scripted`, `starter_home`, and the `vlmchat` command itself."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from vlmchat import files
from vlmchat.request import ModelOptions, ResolvedModel
from vlmchat.worker import client, launch

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "vlmchat"]
PATIENCE_S = 90


def vlmchat(*arguments, stdin=b"", env=None, **options):
    """Run the real command. The result has `returncode`, and `stdout` and `stderr` as text."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=os.environ | (env or {}), **options
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr and "failed unexpectedly" not in result.stderr, result.stderr
    return result


def start_vlmchat(*arguments, **options):
    """The real command as a running `Popen`, with text pipes."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **pipes | options)


def wait_until(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop_workers():
    async def stop(name):
        if connection := await client.running(name):
            await connection.stop(now=True)

    for name in launch.worker_names():
        asyncio.run(stop(name))


class Script:
    """Steers the scripted back end, and tells what it has been through."""

    def __init__(self, home, folder):
        self.folder = folder
        self.choice = ModelOptions(str(folder))
        self._home = home
        self._values = {}

    def set(self, **values):
        """Change entries of `tests.scripted.DEFAULTS`. A running worker follows at once, but for the two sizes."""
        from tests.scripted import DEFAULTS, SCRIPT

        assert values.keys() <= DEFAULTS.keys()
        self._values |= values
        files.write_atomic(self._home / SCRIPT, json.dumps(self._values))

    def seen(self, what="generate"):
        """The journal's entries of one kind: build, load, prefill, generate, together, held, ended or close.

        Those for `generate` and `prefill` tell what reached the model: model, system, turns, pictures, sampling.
        """
        from tests.scripted import JOURNAL

        journal = self._home / JOURNAL
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    def wait_for(self, what, count=1):
        """The `count`-th such entry, once it is there."""
        return wait_until(lambda: self.seen(what)[count - 1 :])[0]

    async def until(self, what, count=1):
        """`wait_for`, in an async test."""
        return await asyncio.to_thread(self.wait_for, what, count)

    def install_engine(self):
        """As a build would leave it, without the cost of a worker."""
        from tests.scripted import BACKEND
        from vlmchat.models import engines, store

        model = store.find(str(self.folder))
        target = ResolvedModel(model.name, str(model.folder), model.revision, "scripted", "cpu", "8bit")
        with engines.building(target, BACKEND.engine_key(None, target)) as folder:
            for step in range(3):
                (folder / f"part{step}").write_text("whole")


@pytest.fixture
def scripted_unbuilt(home, monkeypatch):
    """`scripted`, before its engine is built."""
    from tests.tiny import tiny_folder

    folder = tiny_folder("smolvlm")
    monkeypatch.setenv("VLMCHAT_BACKENDS", "tests.scripted")
    monkeypatch.setenv("VLMCHAT_MODEL", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    yield Script(home, folder)
    stop_workers()


@pytest.fixture
def scripted(scripted_unbuilt):
    """Makes the scripted back end the only one, and a tiny SmolVLM folder the default model, ready to load."""
    scripted_unbuilt.install_engine()
    return scripted_unbuilt


@pytest.fixture(scope="session")
def starter_store(tmp_path_factory, starter_folder):
    """A home in which the real starter model is pulled and its engine for the CPU built, once for the test run."""
    own = tmp_path_factory.getbasetemp()
    home = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "starter"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("VLMCHAT_")}
    command = [*COMMAND, "build", "smolvlm-256m", "--backend", "cpu"]
    with FileLock(home.with_suffix(".lock")):
        if not (home / "built").exists():
            built = subprocess.run(command, env=clean | {"VLMCHAT_HOME": str(home)}, capture_output=True, text=True)
            assert built.returncode == 0, built.stderr
            (home / "built").touch()
    return home


@pytest.fixture
def starter_home(home, starter_store):
    """This test's own home, with the real starter model and its engine. They are hard links: replace, never rewrite."""
    for name in ("models", "engines"):
        shutil.copytree(starter_store / name, home / name, symlinks=True, copy_function=os.link)
    yield home
    stop_workers()
