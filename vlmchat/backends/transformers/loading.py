"""Opens a checkpoint in transformers: from its folder alone, whole, and without running its code unasked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

os.environ["USE_HUB_KERNELS"] = "0"  # read at import: transformers would fetch compiled kernels from the hub
import torch
import transformers
from huggingface_hub import constants
from safetensors import SafetensorError

from vlmchat import machine
from vlmchat.backends.transformers import is_native
from vlmchat.errors import DamagedModelError, UntrustedCodeError, VlmchatError
from vlmchat.families.base import Family
from vlmchat.request import ResolvedModel

Model = Any


@contextmanager
def _opening(family: Family, target: ResolvedModel) -> Iterator[dict[str, bool]]:
    """Gives the arguments for `from_pretrained`, shuts the hub out, and explains failures."""
    folder, own_code = family.checkpoint.folder, not is_native(family)
    if own_code and not target.trust_remote_code:
        raise UntrustedCodeError(
            f"{target.model} can only be run by the Python files that come with it.",
            f"Read them in {folder}, and add --trust-remote-code if you trust them.",
        )
    transformers.logging.disable_progress_bar()
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield {"local_files_only": True, "trust_remote_code": own_code}
    except ImportError as error:
        raise VlmchatError(f"{target.model} needs a package: {' '.join(str(error).split())}", "Install it.") from error
    except UnpicklingError as error:
        raise family.checkpoint.damaged("pytorch_model.bin", "it is damaged, or holds more than weights") from error
    except (OSError, SafetensorError) as error:
        raise DamagedModelError(f"The model in {folder} cannot be read: {error}", "Fetch it again.") from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _dtype(family: Family, device: torch.device, config: Any) -> torch.dtype:
    # Encoder-decoders are small, overflow in float16, and may take positions as floats, which bfloat16 would round.
    if device.type == "cpu" or config.is_encoder_decoder:
        return torch.float32
    if family.overflows_float16:
        return torch.bfloat16
    has_bfloat16 = device.type == "mps" or torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 and config.dtype != torch.float16 else torch.float16


def _device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(machine.cores())
    elif not getattr(torch, device.type).is_available():
        raise VlmchatError(
            f"PyTorch {torch.__version__} cannot use the device {name}.",
            "Install a PyTorch that suits this machine's driver, or use --device cpu.",
        )
    elif device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    return device


def load_model(family: Family, target: ResolvedModel) -> Model:
    folder, device = family.checkpoint.folder, _device(target.device)
    with _opening(family, target) as arguments:
        config = transformers.AutoConfig.from_pretrained(folder, **arguments)
        config._attn_implementation = None  # a config can name flash attention, or a kernel to fetch
        model, found = transformers.AutoModelForImageTextToText.from_pretrained(
            folder,
            config=config,
            dtype=_dtype(family, device, config),
            device_map=device,
            weights_only=True,
            output_loading_info=True,
            **arguments,
        )
    if missing := sorted(found["missing_keys"]):
        # transformers fills them with noise, and the model would answer all the same.
        raise DamagedModelError(
            f"The model in {folder} lacks {len(missing)} of its weights, such as {missing[0]}.", "Fetch it again."
        )
    # Tokens are chosen as on every back end, so no published penalty or cache setting may apply.
    ends = sorted(family.end_tokens) or None
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=ends,
        pad_token_id=ends and ends[0],
        decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        use_cache=True,
    )
    return model.eval().requires_grad_(False)


def load_processor(family: Family, target: ResolvedModel) -> Any:
    with _opening(family, target) as arguments:
        # Mistral published its tokenizers with a pattern that splits words otherwise than in training.
        fix = {"fix_mistral_regex": True} if family.checkpoint.config["model_type"] == "mistral3" else {}
        return transformers.AutoProcessor.from_pretrained(family.checkpoint.folder, **arguments, **fix)
