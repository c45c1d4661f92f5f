"""Choosing between the Triton kernels and plain PyTorch."""

import torch

from vlmchat.backends.cuda.device import use_card
from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.support import AMPERE, without_kernels
from vlmchat.backends.cuda.torch_ops import TorchOps


def _capability(device: torch.device) -> tuple[int, int]:
    major, minor = torch.cuda.get_device_capability(device)
    return major, minor


def plain_reason(device: torch.device) -> str | None:
    return without_kernels(_capability(device))


def open_ops(name: str, settings: dict[str, Setting], overflows_float16: bool) -> TorchOps:
    """The fastest operations that this device can run."""
    if name == "cpu":
        return TorchOps(torch.device(name), torch.float32)
    capability = _capability(device := use_card(name))
    if without_kernels(capability):
        return TorchOps(device, torch.bfloat16 if capability >= AMPERE or overflows_float16 else torch.float16)
    from vlmchat.backends.cuda.fused import FusedOps  # Triton may be missing

    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return FusedOps(device, torch.bfloat16, capability, multiprocessors, settings)
