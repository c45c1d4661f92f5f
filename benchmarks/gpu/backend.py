"""The back end's figures, through its real `build` and the engine loop. Speculative decoding is off."""

import os
import time
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu import models
from vlmchat.backends.cuda.build import TUNING_S, build
from vlmchat.backends.cuda.engine_files import EngineFiles
from vlmchat.backends.cuda.layers import ExpertsLayer
from vlmchat.backends.cuda.limits import bytes_a_token
from vlmchat.backends.cuda.runner import CudaRunner
from vlmchat.backends.cuda.torch_ops import TorchOps
from vlmchat.backends.cuda.tuning import tune
from vlmchat.engine.check import traces
from vlmchat.engine.detokenizer import Detokenizer
from vlmchat.engine.generation import Generation
from vlmchat.engine.loop import EngineLoop
from vlmchat.families import open_family
from vlmchat.request import ResolvedModel, Sampling

CONTEXT = 4096
TOKENS = 256
GREEDY = Sampling(TOKENS, temperature=0.0)
SAMPLED = Sampling(TOKENS, temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5, seed=0)
STEPS = 128


def _target(name: str, folder: Path, weights: str) -> ResolvedModel:
    return ResolvedModel(name, str(folder), "seeded", "cuda", "cuda", weights)


def _family(folder: Path):
    return open_family(next(folder.glob("Q4*.gguf"), folder))


def build_engine(name: str, folder: Path, weights: str) -> dict:
    (folder / weights).mkdir()
    build(_family(folder), _target(name, folder, weights), folder / weights, lambda event: None, tuning_s=0)
    return {"engine_bytes": sum(file.stat().st_size for file in (folder / weights).iterdir())}


def load(name: str, folder: Path, weights: str, context_tokens: int = CONTEXT) -> EngineLoop:
    files = EngineFiles.open(folder / weights)
    runner = CudaRunner(_family(folder), _target(name, folder, weights), files, context_tokens)
    runner.draft_tokens = lambda sequences: 0
    return EngineLoop(runner)


class _Timed(Generation):
    """It notes when each token has become text."""

    def __init__(self, loop: EngineLoop, request, sampling: Sampling):
        self.times = [time.perf_counter()]
        super().__init__(loop.runner.prompt(request), sampling)
        self._detokenizer = Detokenizer(loop.runner.family.text.decode)

    def add(self, token: int) -> bool:
        self._detokenizer.add(token)
        self.times.append(time.perf_counter())
        return super().add(token)


def answer(loop: EngineLoop, request, sampling: Sampling) -> tuple[float, float]:
    """The seconds to the first token's text, and the tokens a second after it."""
    torch.cuda.synchronize()
    times = loop.run(_Timed(loop, request, sampling)).times
    return times[1] - times[0], (sampling.limit - 1) / (times[-1] - times[1] or 1)


def together(loop: EngineLoop, requests, sampling: Sampling) -> float:
    """Tokens a second in all, over `STEPS` steps from when every answer has begun."""
    runs = [_Timed(loop, request, replace(sampling, max_tokens=2000)) for request in requests]
    for run in runs:
        loop.add(run)
    while min(len(run.tokens) for run in runs) < 4:
        loop.step()
        assert not any(run.ended for run in runs), [run.error for run in runs]
    before, started = sum(len(run.tokens) for run in runs), time.perf_counter()
    for _ in range(STEPS):
        loop.step()
    rate = (sum(len(run.tokens) for run in runs) - before) / (time.perf_counter() - started)
    for run in runs:
        run.cancelled.set()
    loop.step()
    return rate


def logits(loop: EngineLoop, requests):
    """Of requests that are answered together."""
    return np.concatenate([each.logits for each in traces(loop, requests, [models.FORCED_ANSWER] * len(requests))])


def _logits_alone(loop: EngineLoop, requests):
    return np.concatenate([logits(loop, [request]) for request in requests])


def speeds(loop: EngineLoop, model: models.Model, sequences: list[int]) -> dict:
    requests = [models.request(loop.runner.family, model, seed) for seed in range(2, 2 + max(13, *sequences))]
    return {
        "first_token_s": median(answer(loop, each, Sampling(1, temperature=0.0))[0] for each in requests[:9]),
        "tokens_per_s": median(answer(loop, each, GREEDY)[1] for each in requests[9:12]),
        "sampled_tokens_per_s": answer(loop, requests[12], SAMPLED)[1],
        "tokens_per_s_by_sequences": {count: together(loop, requests[:count], GREEDY) for count in sequences},
    }


@torch.inference_mode()
def _experts_distance(runner: CudaRunner) -> float:
    """Two layers' experts against plain PyTorch, given the same choice of them.

    Rounding tips near ties between experts, and a seeded model magnifies that until its logits say nothing.
    """
    ops, plain, distances = runner.ops, TorchOps(runner.ops.device, runner.ops.dtype), []
    for layer, tokens in product((runner.decoder.layers[index].ffn for index in (0, 5)), (1, 2, 8, 32, 1056)):
        x = torch.randn(tokens, layer.router.inputs, device=ops.device, dtype=ops.dtype)
        routes = ops.route(ops.linear(x, layer.router, layer.router_norm), layer.top_k, layer.expert_scale)
        with mock.patch.object(plain, "route", return_value=routes):
            layer(ops, ours := x.clone())
            layer(plain, theirs := x.clone())
        distances.append(models.logit_error(*((each.float() - x).cpu().numpy() for each in (ours, theirs))))
    return max(distances)


def accuracy(name: str, folder: Path, weights: str) -> dict:
    """The chat's logits alone: against a batch, against plain PyTorch, and against transformers in float32."""
    model = models.MODELS[name]
    with closing(load(name, folder, weights)) as loop:
        family = loop.runner.family
        alone = _logits_alone(loop, chat := models.chat(family, model))
        # Long answers that are under way, so that every token of the chat is decoded in a full batch.
        for seed in range(100, 130 if model.tiny else 106):
            prompt = loop.runner.prompt(models.request(family, model, seed))
            loop.add(last := Generation(prompt, Sampling(2000, temperature=0.0)))
        while not last.tokens and not last.ended:
            loop.step()
        batched, found = logits(loop, chat), {}
        if isinstance(loop.runner.decoder.layers[0].ffn, ExpertsLayer):
            found["experts_distance"] = _experts_distance(loop.runner)
    with mock.patch.dict(os.environ, CC="no-such-compiler"), closing(load(name, folder, weights)) as loop:
        plain = _logits_alone(loop, chat)
    found |= {
        "logit_distance_batched": models.logit_error(batched, alone),
        "logit_distance_to_plain": models.logit_error(alone, plain),
    }
    return found | ({"logit_error": models.logit_error(alone, np.load(folder / "logits.npy"))} if model.tiny else {})


def measure(name: str, folder: Path, weights: str, sequences: list[int]) -> dict:
    """The engine is tuned only now, since it shared the card while it was built."""
    model, files = models.MODELS[name], EngineFiles.open(folder / weights)
    with closing(load(name, folder, weights)) as loop:
        loop.runner.ops.chosen = files.settings = {}
        with torch.inference_mode():
            tune(loop.runner, TUNING_S, lambda event: None)
            loop.runner.steps.forget_graphs()
        files.finish()
        found = speeds(loop, model, sequences)
        found["bytes_a_token"] = bytes_a_token(loop.runner.family, weights, model.prompt_tokens + TOKENS // 2)
    return found


def on_a_smaller_card(name: str, folder: Path, weights: str, card_bytes: int) -> dict:
    """With all other memory taken, an answer that ends at a context of 8,192 tokens."""
    ballast = torch.empty(torch.cuda.mem_get_info()[1] - card_bytes, dtype=torch.uint8, device="cuda")
    with closing(load(name, folder, weights, 8192)) as loop:
        request = models.request(loop.runner.family, models.MODELS[name], 0, 8192 - 16)
        first_token_s, rate = answer(loop, request, Sampling(16, temperature=0.0))
        found = {"first_token_s": first_token_s, "tokens_per_s": rate, "offloaded_bytes": loop.runner.offloaded_bytes}
    del ballast
    return found
