"""The decoder alone, ours and llama.cpp's. Both are given their tokens, so nothing is sampled or speculated."""

import json
import shutil
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.processes import run
from vlmchat.backends.cpu.runner import CpuRunner
from vlmchat.backends.cpu.state import PagedState
from vlmchat.backends.runner import Chunk

Rates = dict[str, float]
"""Tokens a second: `prefill`, and `decode` over all sequences."""


def medians(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: median(row[key] for row in rows) for key in rows[0]}


def program(name: str, folder: Path | None) -> str:
    """One of llama.cpp's, from this folder or the PATH."""
    if not (found := shutil.which(name, path=folder)):
        raise SystemExit(f"{name} was not found. Build llama.cpp for this machine, and name its folder with --llama.")
    return found


def _copy(runner: CpuRunner, state: PagedState) -> PagedState:
    """With a KV cache of its own, as an unrelated prompt would have. A fork would share the pages."""
    copy = runner.new_state()
    copy.make_writable(state.length)
    for target, source in zip([*copy.pages, copy.recurrent], [*state.pages, state.recurrent], strict=True):
        target[:] = source
    copy.length = state.length
    return copy


def ours(runner: CpuRunner, prompt_tokens: int, steps: int, sequences: list[int]) -> list[Rates]:
    """For each number of sequences."""
    random, rows = np.random.default_rng(0), []
    prompt = runner.family.with_positions(random.integers(0, 1000, prompt_tokens), ())
    state, started = runner.new_state(), time.perf_counter()
    for start in range(0, prompt_tokens, runner.step_tokens):
        tokens = prompt.ids[start : start + runner.step_tokens].tolist()
        runner.step([Chunk(state, prompt, tokens, int(start + len(tokens) == prompt_tokens))])
    prefill_s = time.perf_counter() - started
    for count in sequences:
        states, started = [_copy(runner, state) for _ in range(count)], time.perf_counter()
        for tokens in random.integers(0, 1000, (steps, count, 1)).tolist():
            logits = runner.step([Chunk(each, prompt, token, 1) for each, token in zip(states, tokens, strict=True)])
        rows.append({"prefill": prompt_tokens / prefill_s, "decode": steps * count / (time.perf_counter() - started)})
        if not np.isfinite(logits[-1][0].values()).all():
            raise SystemExit("The logits are not finite.")
    return rows


def llama_cpp(
    folder: Path | None, file: Path, threads: int, prompt_tokens: int, steps: int, sequences: list[int], flash: str
) -> list[Rates]:
    """For each number of sequences. Their prompt is prefilled once, and copied."""
    sizes = "-npp", prompt_tokens, "-ntg", steps, "-npl", ",".join(map(str, sequences))
    context = "-c", (prompt_tokens + steps + 256) * max(sequences), "-fa", flash, "-t", threads, "-tb", threads
    shared = ["-pps"] * (sequences != [1])
    command = program("llama-batched-bench", folder), "-m", file, *sizes, *context, *shared, "--output-format", "jsonl"
    rows = [json.loads(line) for line in run(*command).stdout.splitlines() if line.startswith("{")]
    return [{"prefill": row["speed_pp"], "decode": row["speed_tg"]} for row in rows]
