"""The best that this machine could do with a model. Measuring it loads a runtime, so the host gives it a process."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlmchat import machine
from vlmchat.families import open_family
from vlmchat.families.base import SpecFamily
from vlmchat.families.spec import Experts
from vlmchat.request import Request, ResolvedModel

_PROBE_BYTES = 2**29  # far more than any CPU's caches hold
_CPU_WEIGHT_BYTES = {"full": 2, "8bit": 1, "4bit": 0.5}


@dataclass(frozen=True)
class Limits:
    tokens_per_s: float | None = None
    """Each token has to read every weight of the decoder, and what it sees of the KV cache, once."""
    first_token_s: float | None = None
    """The prompt's products take this long at the rates of bare ones."""


def measure(target: ResolvedModel, request: Request) -> Limits:
    """Only those limits that are known for this family and back end."""
    if not isinstance(family := open_family(Path(target.folder)), SpecFamily):
        return Limits()
    prompt = family.prompt(request, target.device)
    if target.backend == "cuda":
        from vlmchat.backends.cuda.limits import bytes_a_token, copy_rate

        rate = copy_rate(target.device)
        return Limits(rate and rate / bytes_a_token(family, target.weights, len(prompt)))
    if target.device != "cpu":
        return Limits()
    tokens_per_s = cpu_decode_limit(family, target.weights, len(prompt), read_rate())
    if target.backend not in ("cpu", "onnx") or target.weights != "8bit":
        return Limits(tokens_per_s)
    from vlmchat.backends.ort.limits import first_token_limit_s

    return Limits(tokens_per_s, first_token_limit_s(family, prompt, target.backend))


def read_rate() -> float:
    """Bytes a second that all cores together read from memory, at best."""
    parts = np.array_split(np.ones((2, _PROBE_BYTES // 8), np.float32), machine.cores(), axis=1)
    times = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(7):
            started = time.perf_counter()
            list(pool.map(lambda part: np.vdot(*part), parts))  # a core reads two streams faster than one
            times.append(time.perf_counter() - started)
    return _PROBE_BYTES / min(times)


def cpu_decode_limit(family: SpecFamily, weights: str, context_tokens: int, bytes_per_s: float) -> float:
    """Tokens a second, at the nominal width of each weight, and with a KV cache in float16."""
    spec, width = family.decoder, _CPU_WEIGHT_BYTES[weights]
    count = float(family.checkpoint.count(*spec.linears, spec.head))
    for ffn in (block.ffn for block in spec.blocks if isinstance(block.ffn, Experts)):
        count -= family.checkpoint.count(ffn.up, ffn.down) * (1 - ffn.top_k / ffn.count)
    return bytes_per_s / (count * width + 2 * spec.seen_values(context_tokens))
