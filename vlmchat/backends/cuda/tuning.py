"""Warm-up and autotuning: compiling the kernels, and choosing their settings on the user's card.

A kernel timed alone misleads: its weights stay in the L2 cache, and it overlaps with nothing. So each candidate is
judged by the time of a whole decoding step.
"""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import compress, zip_longest

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from vlmchat import machine
from vlmchat.backends.cuda.fused import FusedOps, Launch, Uses
from vlmchat.backends.cuda.kernels import Setting
from vlmchat.backends.cuda.runner import CudaRunner
from vlmchat.backends.cuda.sampling import Row
from vlmchat.backends.runner import Chunk
from vlmchat.backends.sampling import Sampler
from vlmchat.events import Progress, Report
from vlmchat.families.prompt import Prompt
from vlmchat.request import Picture, Request, Sampling, Turn

_TYPICAL_POSITION = 1000
_STEPS = 5
_PASSES = 2
"""The best setting of one kernel depends on those of its neighbours."""
_CLEAR_GAIN = 0.998
_log = logging.getLogger(__name__)


def _fused(runner: CudaRunner) -> FusedOps:
    assert isinstance(runner.ops, FusedOps)
    return runner.ops


def _text(runner: CudaRunner, tokens: int) -> Prompt:
    return runner.family.with_positions(np.zeros(tokens, np.int64), ())


def uses_of(runner: CudaRunner, work: Callable[[], object]) -> Uses:
    """The tunable kernels that `work` would launch. They are left out of it."""
    ops, uses = _fused(runner), Uses()
    ops.uses = uses
    try:
        work()
    finally:
        ops.uses = None
    return uses


def compiles(device: torch.device, launches: Iterable[Launch], setting: Setting) -> bool:
    """Several threads may call it, as the compiler lets go of the interpreter."""
    try:
        with torch.cuda.device(device), torch.inference_mode():
            for launch in launches:
                launch(setting)
    except OutOfResources:
        return False
    return True


def _run_decoder(runner: CudaRunner) -> None:
    """With every number of tokens that has kernels of its own."""
    for count in (1 << power for power in range(runner.max_sequences.bit_length() + 2)):
        prompt = _text(runner, count)
        sampler = Sampler(Sampling(2, temperature=0.0, repetition_penalty=1.1), prompt)
        with closing(runner.new_state()) as state:
            runner.step([Chunk(state, prompt, prompt.ids.tolist(), 1, sampler=sampler)])
            if count <= runner.max_sequences:
                runner.steps.launch([Row(state, prompt, count - 1, 0, sampler)] * count, graphed=False)


def _run_encoder(runner: CudaRunner) -> None:
    """With a picture that needs resizing both ways."""
    grey = Picture.of(700, 500, bytes([128]) * (700 * 500 * 3))
    (slot,) = runner.prompt(Request((Turn.of("user", "What is this?", (grey,)),), detail="low")).slots
    with torch.cuda.device(runner.ops.device):
        runner.encode(runner.preprocess(slot))
        runner.ops.resize(
            torch.zeros(4, 4, 3, dtype=torch.uint8, device=runner.ops.device), 3, 3, runner.ops.filters[0]
        )


def warm_up(runner: CudaRunner) -> None:
    """Compile every kernel that a request may need, so that a later start finds them all in Triton's cache."""
    ops = _fused(runner)
    with ThreadPoolExecutor(min(machine.cores(), 16)) as pool:
        jobs: list[Future[object]] = [pool.submit(_run_encoder, runner)]
        for use, (_, launches) in uses_of(runner, partial(_run_decoder, runner)).items():
            jobs.append(pool.submit(compiles, ops.device, launches, ops.chosen[use]))
        for job in jobs:
            job.result()
    _run_decoder(runner)


def step_ms(runner: CudaRunner, rows: Sequence[Row]) -> float:
    """The median time of a step, captured anew."""
    runner.steps.forget_graphs()
    torch.cuda.empty_cache()  # the old graphs' memory would otherwise pile up, as a capture cannot reclaim it
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_STEPS + 3)]
    for mark in marks:
        runner.steps.launch(rows)
        mark.record()
    marks[-1].synchronize()
    return float(sorted(map(torch.cuda.Event.elapsed_time, marks[2:], marks[3:]))[_STEPS // 2])


def tune(runner: CudaRunner, limit_s: float, report: Report) -> None:
    """Improve the settings for one sequence. The uses take turns, so each has tried its likeliest when time is up."""
    started, ops, width = time.monotonic(), _fused(runner), min(machine.cores(), 16)
    with closing(runner.new_state()) as state, ThreadPoolExecutor(width) as pool:
        state.reserve((position := min(_TYPICAL_POSITION, runner.context_tokens // 2)) + 1)
        rows = [Row(state, _text(runner, 1), position, 0, None)]
        uses = uses_of(runner, partial(runner.steps.launch, rows, graphed=False))
        turns = zip_longest(*([(use, calls, setting) for setting in found] for use, (found, calls) in uses.items()))
        trials = [trial for turn in turns for trial in turn if trial] * _PASSES
        for done in range(len(uses), len(trials), width):
            if time.monotonic() - started >= limit_s:
                break
            report(Progress("build", "Tuning the kernels", done, len(trials)))
            names, launches, settings = zip(*trials[done : done + width], strict=True)
            usable = list(pool.map(partial(compiles, ops.device), launches, settings))
            best_ms = step_ms(runner, rows)  # anew, as the card's clocks drift
            for use, setting in compress(zip(names, settings, strict=True), usable):
                kept, ops.chosen[use] = ops.chosen[use], setting
                trial_ms = step_ms(runner, rows)
                _log.info("%s %s: %.4f ms a step, against %.4f", use, setting, trial_ms, best_ms)
                if trial_ms < best_ms * _CLEAR_GAIN:
                    best_ms = trial_ms
                else:
                    ops.chosen[use] = kept
