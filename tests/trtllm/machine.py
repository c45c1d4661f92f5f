"""A pretended workstation: an `nvidia-smi`, an `mpirun`, a CUDA toolkit, and an interpreter that holds the stand-in."""

import json
import shutil
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil
from filelock import FileLock

from vlmchat import machine
from vlmchat.backends.trtllm import environment

STANDIN = Path(__file__).parent / "standin"
PACKAGES = ("numpy==1.26.4", "transformers==4.57.3", "pillow==10.3.0")
"""As in TensorRT-LLM's environment. torch would cost gigabytes, so the stand-in has a little one of its own."""
SCRIPTS = ("models/contrib/opt", "models/core/enc_dec", "models/core/internlm2")


def oldest_python():
    """Python 3.10, the oldest that TensorRT-LLM has wheels for."""
    managed = (".pyenv/versions/3.10.*/bin/python", ".local/share/uv/python/cpython-3.10.*/bin/python")
    for python in (*(found for pattern in managed for found in Path.home().glob(pattern)), "python3.10"):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-c", ""], check=True, capture_output=True)
            return python, "3.10"
    version = "{}.{}".format(*sys.version_info)
    warnings.warn(f"There is no Python 3.10, so TensorRT-LLM's stand-in runs on {version}.", stacklevel=1)
    return sys.executable, version


def cached_packages(version):
    """Installed once for the machine."""
    folder = platformdirs.user_cache_path("vlmchat-tests", ensure_exists=True) / "-".join((version, *PACKAGES))
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            aside = Path(f"{folder}.partial")
            shutil.rmtree(aside, ignore_errors=True)
            options = ["--quiet", "--system-certs", "--only-binary=:all:", f"--python-version={version}"]
            install = [sys.executable, "-m", "uv", "pip", "install", *options]
            subprocess.run([*install, "--target", aside, *PACKAGES], check=True)
            aside.rename(folder)
    return folder


def write_standin(site, packages, release=environment.RELEASE):
    """From release 1.3 on, without the engine flow."""
    dropped = ("runtime", "commands", "tools", "models") if release >= "1.3" else ()
    shutil.copytree(STANDIN, site, ignore=shutil.ignore_patterns("convert_checkpoint.py", *dropped), dirs_exist_ok=True)
    (site / "packages.pth").write_text(f"{packages}\n")
    details = site / f"tensorrt_llm-{release}.dist-info"
    details.mkdir()
    (details / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {release}\n")


def write_scripts(examples):
    for folder in SCRIPTS:
        (examples / folder).mkdir(parents=True)
        shutil.copy(STANDIN / "convert_checkpoint.py", examples / folder)


def gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def until(condition):
    """pytest's own time limit ends the wait."""
    while not condition():
        time.sleep(0.02)


class Bench:
    """The folder through which tests steer the stand-in and see what it was asked."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        self.program("nvidia-smi", f"cat '{folder}/gpus.csv'")
        self.program("mpirun", "true")
        self.program("bin/nvcc", "echo 'Cuda compilation tools, release 13.0, V13.0.88'")
        self.gpus("NVIDIA RTX 6000 Ada")
        self.order()
        self.forget()

    def program(self, name, line):
        (self.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.folder / name).chmod(0o755)

    def gpus(self, *names, driver="580.95.05", capability="8.9"):
        rows = [f"GPU-{index}a, {driver}, 49140, 48000, {name}, {capability}\n" for index, name in enumerate(names)]
        (self.folder / "gpus.csv").write_text("".join(rows))
        machine._listing.cache_clear()

    def order(self, orders=None):
        """By event: "hang", "crash" or an error's text. Also `say`, `stall`, `drop end id` and `model types`."""
        (self.folder / "orders.new").write_text(json.dumps(orders or {}))
        (self.folder / "orders.new").replace(self.folder / "orders.json")

    def forget(self):
        (self.folder / "journal.jsonl").write_text("")

    def events(self, *names):
        lines = (self.folder / "journal.jsonl").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] in names]
