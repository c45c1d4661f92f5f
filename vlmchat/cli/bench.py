"""`vlmchat bench`."""

import asyncio
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace
from statistics import median
from typing import Any

import click

from vlmchat.chat.reply import Reply
from vlmchat.chat.service import ChatService
from vlmchat.cli.options import choice_options, detail_option
from vlmchat.cli.output import Reporter, print_json
from vlmchat.events import Done, Progress, Ready
from vlmchat.pictures.unseen import unseen_picture
from vlmchat.request import Detail, ModelOptions, Request, ResolvedModel, Sampling, Turn
from vlmchat.text import one_line

_SAMPLING = Sampling(max_tokens=64, temperature=0)


async def _answer(
    service: ChatService, choice: ModelOptions, request: Request, report: Reporter
) -> tuple[str, Ready, Done]:
    reply = Reply()
    async with aclosing(service.answer(choice, request)) as events:
        async for event in events:
            reply.add(event)
            if isinstance(event, Progress):
                report(event)
    assert reply.ready and reply.done
    return reply.text, reply.ready, reply.done


async def _limits(target: ResolvedModel | None, request: Request) -> dict[str, float | None]:
    from vlmchat.backends.limits import Limits, measure

    found = Limits()
    if target:
        os.environ["PYTHONSAFEPATH"] = "1"  # or the new process would import from the user's folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process, suppress(BrokenExecutor):
            found = await asyncio.wrap_future(process.submit(measure, target, request))
    return {"memory_limit_tokens_per_s": found.tokens_per_s, "arithmetic_limit_first_token_s": found.first_token_s}


async def _measure(choice: ModelOptions, detail: Detail, rounds: int, report: Reporter) -> dict[str, Any]:
    loads, fresh, follow_ups = [], [], []
    async with ChatService() as service:
        for _ in range(rounds):
            question = Turn.of("user", "Describe this picture in detail.", (unseen_picture(),))
            request = Request((question,), detail=detail, sampling=_SAMPLING)
            text, ready, done = await _answer(service, choice, request, report)
            turns = question, Turn.of("assistant", text), Turn.of("user", "Which colour stands out?")
            follow_ups.append((await _answer(service, choice, replace(request, turns=turns), report))[2])
            loads.append(ready.load_s)
            fresh.append(done)
        target = await service.target(choice)
    return {
        **{name: getattr(ready, name) for name in ("model", "backend", "device", "weights")},
        "prompt_tokens": done.prompt_tokens,
        "load_s": loads[0],
        "first_token_s": median(each.first_token_s for each in fresh),
        "follow_up_first_token_s": median(each.first_token_s for each in follow_ups),
        "tokens_per_s": median(each.tokens_per_s for each in fresh),
        **await _limits(target, request),
    }


@click.command()
@choice_options
@detail_option
@click.option("--rounds", metavar="N", type=click.IntRange(1), default=3, help="Pictures to ask about (default 3).")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(choice: ModelOptions, detail: Detail, rounds: int, as_json: bool) -> None:
    """Measure how fast a model runs here.

    Each round asks for 64 tokens about a new 2048x1536 picture, and then follows up. The figures are medians. With
    --detail high they compare with those in the manual. Run `vlmchat stop` first to time a cold load.
    """
    with Reporter() as report:
        figures = asyncio.run(_measure(choice, detail, rounds, report))
    if as_json:
        print_json(figures)
        return
    decode = f"{figures['tokens_per_s']:.1f} tokens/s"
    if limit := figures["memory_limit_tokens_per_s"]:
        decode += f", {figures['tokens_per_s'] / limit:.0%} of what this machine's memory allows"
    first = f"{figures['first_token_s']:.2f} s for a prompt of {figures['prompt_tokens']:,} tokens"
    if soonest_s := figures["arithmetic_limit_first_token_s"]:
        first += f", {soonest_s / figures['first_token_s']:.0%} of the speed that its arithmetic allows"
    click.echo(one_line("{model} on {backend}, {device}, {weights} weights".format(**figures)))
    click.echo(f"  Load         {figures['load_s']:.2f} s")
    click.echo(f"  First token  {first}")
    click.echo(f"  Follow-up    {figures['follow_up_first_token_s']:.2f} s")
    click.echo(f"  Decode       {decode}")
