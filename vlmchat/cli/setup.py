"""`vlmchat setup`: install a runtime that needs an environment of its own, and prove it on this machine."""

import time

import click

from vlmchat import paths
from vlmchat.chat.trtllm_check import MODEL, prove
from vlmchat.cli.options import complete_models
from vlmchat.cli.output import Reporter, notice
from vlmchat.errors import VlmchatError
from vlmchat.text import printable


@click.command()
@click.argument("runtime", type=click.Choice(["trtllm"]))
@click.option(
    "-m", "--model", default=MODEL, shell_complete=complete_models, help=f"The model to check. Default: {MODEL}."
)
@click.option("--no-check", is_flag=True, help="Only install. --backend auto then does not take it.")
def setup(runtime: str, model: str, no_check: bool) -> None:
    """Install TensorRT-LLM in an environment of its own, check its answers, and race it against the cuda back end.

    It needs Linux, an NVIDIA GPU from Ampere on, driver 580, the CUDA 13 toolkit, OpenMPI, Python 3.12 or 3.10 with its
    shared library, and about 25 GB of disk. The check downloads its model, and needs vlmchat's torch extra. An
    environment that VLMCHAT_TRTLLM_PYTHON or the setting trtllm_python names is left unchanged.
    """
    from vlmchat.backends.trtllm.setup import install
    from vlmchat.cli import doctor, self_test

    began, lines = time.time(), list[str]()
    failures = []
    try:
        with Reporter() as report:
            install(report)
        notice("TensorRT-LLM is installed, and starts.")
        if not no_check:
            with Reporter() as report:
                prove(model, report, lines.append)
    except VlmchatError as error:
        failures.append(f"Error: {error}")
        raise
    finally:
        for line in lines:
            print(printable(line), flush=True)
        logs = self_test.recent_logs(began) if failures else []
        if lines or logs:
            sections = [doctor.describe(doctor.examine()), *lines, *failures, *logs]
            self_test.write_report(paths.logs_dir() / "setup-trtllm.txt", sections)
