"""Fixtures for all tests: an empty home for each, and the starter model's real weights."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from vlmchat import machine

pytest_plugins = ["tests.hub", "tests.scripted.fixtures"]

STARTER = "HuggingFaceTB/SmolVLM-256M-Instruct"

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start a thousand Pythons. Without cached bytecode each would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Tests run side by side, so these thread pools would only spin on each other's cores.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the million lasting objects that torch and transformers make on import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the user's settings or chats, and none leaves a warm worker behind."""
    for name in list(os.environ):
        if name.startswith("VLMCHAT_") and name != "VLMCHAT_TRTLLM_PYTHON":
            monkeypatch.delenv(name)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("VLMCHAT_HOME", str(folder))
    monkeypatch.setenv("VLMCHAT_KEEP_ALIVE", "0")
    machine._listing.cache_clear()
    for other_store in ("OLLAMA_MODELS", "VLMCHAT_LM_STUDIO"):
        monkeypatch.setenv(other_store, str(folder / other_store))
    return folder


@pytest.fixture(scope="session")
def starter_folder():
    """The starter model in the Hugging Face cache, downloaded once for the machine."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(STARTER, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
