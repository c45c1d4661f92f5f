"""Which back end runs a model on this machine, and why the others do not."""

from collections.abc import Mapping
from dataclasses import dataclass

from vlmchat.backends import registry
from vlmchat.backends.registry import Runtime, backend
from vlmchat.errors import InputError, UntrustedCodeError
from vlmchat.families.base import Family
from vlmchat.models import quantized
from vlmchat.provision import fit
from vlmchat.request import ModelOptions, Weights


@dataclass(frozen=True)
class Decision:
    backend: str
    device: str
    weights: Weights
    notices: tuple[str, ...] = ()
    """Why something faster was passed over, where the user would wonder."""


def decide(choice: ModelOptions, family: Family, failed: Mapping[Runtime, str] = {}) -> Decision:
    """Judged from the model's JSON files. `auto` passes over the `failed` ones; a named back end stands or falls."""
    named = choice.backend != "auto"
    candidates = registry.candidates(choice.backend, choice.device)
    if named and not candidates:
        own = backend(choice.backend).devices
        problem = backend(choice.backend).unavailable(own[0]) if choice.device == "auto" else None
        raise InputError(
            f"The {choice.backend} back end cannot run here.",
            problem or f"It runs on {' or '.join(own)}: change --device or --backend.",
        )
    quantized.require_reader(family.checkpoint, (not backend(name).unsupported(family) for name, _ in candidates))
    if choice.beam_search:
        candidates.sort(key=lambda runtime: not backend(runtime[0]).beams)
    reasons: dict[Runtime, str] = {}
    for name, device in candidates:
        each = backend(name)
        problem = each.unavailable(device) or each.unsupported(family)
        if not problem and not named:
            problem = failed.get((name, device)) or each.declines(family, device, choice)
        if not problem and choice.tensor_parallel > 1 and name != "trtllm":
            problem = "Only the trtllm back end spreads a model over several GPUs."
        if not problem:
            try:
                weights = each.settle_weights(family, device, choice.weights)
                told: tuple[str, ...] = ()
                if each.offloads or (choice.weights == "auto" and len(each.auto_weights) > 1):
                    verdict = fit.assess(family, (name, device), choice.weights)
                    weights, told = verdict.weights, (verdict.reason,) * verdict.offloads
            except InputError as error:
                problem = str(error)
            else:
                return Decision(name, device, weights, (*_remarks(reasons, failed, device), *told))
        reasons[name, device] = problem
    if named:
        raise InputError(f"The {choice.backend} back end cannot be used.", " ".join(dict.fromkeys(reasons.values())))
    listed = "".join(f"\n  {name} on {device}: {reason}" for (name, device), reason in reasons.items())
    raise InputError(f"No back end can run this model here.{listed}", "" if reasons else "Choose another --device.")


def require_consent(choice: ModelOptions, family: Family) -> None:
    """Refuse, before the weights are fetched, a model that no back end here runs without the model's own code."""
    backends = [(backend(name), device) for name, device in registry.candidates(choice.backend, choice.device)]
    able = [each for each, device in backends if not (each.unavailable(device) or each.unsupported(family))]
    if able and not choice.trust_remote_code and all(each.runs_own_code(family) for each in able):
        raise UntrustedCodeError(
            f"{choice.model} comes with Python code of its own, which the {able[0].name} back end would run.",
            "Add --trust-remote-code if you trust its publisher. With `vlmchat pull` that only fetches the code.",
        )


def _remarks(reasons: dict[Runtime, str], failed: Mapping[Runtime, str], device: str) -> tuple[str, ...]:
    remarks = [
        f"The {name} back end is passed over: {failed[name, on]}" for name, on in reasons if failed.get((name, on))
    ]
    on_gpu = [reason for runtime, reason in reasons.items() if runtime[1] == "cuda" and runtime not in failed]
    if device == "cpu" and on_gpu:
        remarks.append(f"The GPU is not used. {on_gpu[-1]}")
    return tuple(remarks)
