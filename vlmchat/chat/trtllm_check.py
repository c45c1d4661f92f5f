"""Proving TensorRT-LLM on this machine: its answers are checked, and it is raced against the cuda back end."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from vlmchat.chat.defaults import default_choice
from vlmchat.chat.service import ChatService
from vlmchat.errors import VlmchatError
from vlmchat.events import Done, Notice, Progress, Report, Text
from vlmchat.pictures.unseen import unseen_picture
from vlmchat.request import ModelOptions, Request, Sampling, Turn

MODEL = "qwen3-vl-2b"
"""The smallest in the catalogue that both TensorRT-LLM and the cuda back end run."""
RIVAL = "cuda", "cuda"
_TOKENS = 64
_ROUNDS = 3


def prove(model: str, report: Report, found: Callable[[str], None]) -> None:
    """It blocks, and tells `found` each finding as it is made."""
    choice = replace(default_choice(model=model, backend="trtllm"), device="cuda", weights="auto")
    asyncio.run(_prove(choice, report, found))


async def _check(service: ChatService, choice: ModelOptions, report: Report, found: Callable[[str], None]) -> None:
    async with aclosing(service.build(choice, check=True)) as events:
        async for event in events:
            if isinstance(event, Progress | Notice):
                report(event)
            elif isinstance(event, Text):
                found(event.text)


async def _time(service: ChatService, choice: ModelOptions, report: Report) -> float:
    """Seconds for an answer about a new picture. The first round only warms up."""
    times = []
    for _ in range(1 + _ROUNDS):
        question = Turn.of("user", "Describe this picture in detail.", (unseen_picture(),))
        request = Request((question,), sampling=Sampling(_TOKENS, temperature=0))
        async with aclosing(service.answer(choice, request)) as events:
            async for event in events:
                if isinstance(event, Progress):
                    report(event)
                elif isinstance(event, Done):
                    times.append(event.first_token_s + (_TOKENS / event.tokens_per_s if event.tokens_per_s else 0))
    return sorted(times[1:])[_ROUNDS // 2]


async def _prove(choice: ModelOptions, report: Report, found: Callable[[str], None]) -> None:
    from vlmchat.backends.trtllm import checked
    from vlmchat.families import open_family

    async with ChatService() as service:
        await _check(service, choice, report, found)
        ours_s, target = await _time(service, choice, report), await service.target(choice)
        assert target
        found(f"trtllm takes {ours_s:.2f} s for a picture and {_TOKENS} tokens.")
        try:
            rival_s = await _time(service, replace(choice, backend=RIVAL[0], device=RIVAL[1]), report)
        except VlmchatError as error:
            found(f"There is no race: {error} `--backend auto` now takes trtllm for {target.model}.")
            return
    winner = "trtllm" if ours_s <= rival_s else RIVAL[0]
    if winner != "trtllm":
        checked.record(open_family(Path(target.folder)), target.device, target.weights, "slower")
    found(f"{RIVAL[0]} takes {rival_s:.2f} s. {winner} wins, so `--backend auto` takes it for {target.model}.")
