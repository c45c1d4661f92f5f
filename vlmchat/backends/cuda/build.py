"""Building an engine: repack or quantize the weights, compile every kernel that a request may need, and tune."""

from contextlib import closing, suppress
from pathlib import Path

import torch

from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.backends.cuda.ops import open_ops, plain_reason
from vlmchat.backends.cuda.quantize_model import quantize_model
from vlmchat.backends.cuda.runner import CudaRunner, too_big
from vlmchat.events import Notice, Progress, Report
from vlmchat.families.base import SpecFamily
from vlmchat.request import ResolvedModel

TUNING_S = 20.0


@torch.inference_mode()
def build(family: SpecFamily, target: ResolvedModel, folder: Path, report: Report, tuning_s: float = TUNING_S) -> None:
    files = EngineFiles(folder)
    ops = open_ops(target.device, files.settings, family.overflows_float16)
    with suppress(torch.OutOfMemoryError):
        if target.weights != "full":
            quantize_model(family, files, ops, 4 if target.weights == "4bit" else 8, report)
        if ops.device.type == "cuda" and (reason := plain_reason(ops.device)):
            report(Notice(f"This model will run on plain PyTorch, which is several times slower. {reason}"))
        elif ops.device.type == "cuda":
            from vlmchat.backends.cuda.tuning import tune, warm_up  # Triton may be missing

            report(Progress("build", "Compiling the kernels"))
            with closing(CudaRunner(family, target, files)) as runner:
                warm_up(runner)
                tune(runner, tuning_s, report)
        files.finish()
        return
    raise too_big(family, target, ops.device)
