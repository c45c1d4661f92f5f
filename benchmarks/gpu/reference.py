"""What the back end is held against: the card's copy rate, transformers' logits, and llama.cpp's speed."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from benchmarks import seeded_gguf
from benchmarks.cpu.decoders import program
from benchmarks.gpu import models
from benchmarks.processes import run
from vlmchat.backends.cuda.limits import copy_rate
from vlmchat.families import open_family


def card() -> dict:
    return {"name": torch.cuda.get_device_name(), "copy_bytes_per_s": copy_rate("cuda")}


@torch.inference_mode()
def _logits(network, family, requests):
    rows = []
    for request in requests:
        prompt = family.prompt(request, "cuda")
        ids = torch.tensor([[*prompt.ids, *models.FORCED_ANSWER[:-1]]], device="cuda")
        inputs = {name: torch.tensor(value).cuda() for name, value in family.transformers_inputs(prompt.slots).items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(network.dtype)
        if prompt.positions is not None:
            inputs["mm_token_type_ids"] = (ids == family.picture_token).int()
        if prompt.bidirectional:
            inputs["token_type_ids"] = (ids == family.picture_token).int()
        rows.append(network(ids, **inputs, logits_to_keep=len(models.FORCED_ANSWER)).logits[0].float().cpu())
    return torch.cat(rows).numpy()


def seed(name: str, folder: Path) -> dict:
    """Write the checkpoint and its float32 logits, and give what bfloat16 costs transformers itself."""
    if not models.MODELS[name].tiny:
        seeded_gguf.write(name, folder / "Q4_K_M.gguf")
        return {}
    network, family = models.write(models.MODELS[name], folder), open_family(folder)
    chat = models.chat(family, models.MODELS[name])
    torch.backends.cudnn.allow_tf32 = False
    np.save(folder / "logits.npy", exact := _logits(deepcopy(network).float(), family, chat))
    return {"logit_error": models.logit_error(_logits(network, family, chat), exact)}


def llama_cpp(programs: Path, name: str, folder: Path, weights: str, sequences: list[int], steps: int) -> dict:
    """Its decoder alone. It is given its tokens and samples nothing, which favours it a little."""
    model, file = models.MODELS[name], folder / "Q4_K_M.gguf"
    if model.tiny:
        kind = {"full": "F16", "8bit": "Q8_0", "4bit": "Q4_K_M"}[weights]
        seeded_gguf.write_decoder(name, kind, file := folder.with_name("peer.gguf"))
    counts = ",".join(map(str, [1, 1, *sequences]))  # the first warms up
    sizes = "-npp", model.prompt_tokens, "-ntg", steps, "-npl", counts, "-ub", 2048
    context = "-c", (model.prompt_tokens + steps + 256) * max(sequences), "-ngl", 999, "-fa", "on"
    printed = run(program("llama-batched-bench", programs), "-m", file, *sizes, *context, "--output-format", "jsonl")
    _, one, *rows = [json.loads(line) for line in printed.stdout.splitlines() if line.startswith("{")]
    by_sequences = {row["pl"]: row["speed_tg"] for row in rows}
    return {"prefill_s": one["t_pp"], "tokens_per_s": one["speed_tg"], "tokens_per_s_by_sequences": by_sequences}
