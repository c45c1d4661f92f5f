"""Fitting a conversation into a model's context, by leaving out whole old turns."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from vlmchat.backends.runner import Runner
from vlmchat.backends.shown import as_shown
from vlmchat.errors import InputError
from vlmchat.events import Notice
from vlmchat.families.prompt import Prompt
from vlmchat.request import Request, Turn
from vlmchat.text import counted


def fit(request: Request, runner: Runner) -> tuple[Prompt, list[Notice]]:
    """The prompt for as much of the conversation as leaves room for an answer, and what the user should know."""
    request = as_shown(request)
    turns, limit = request.turns, runner.context_tokens
    if request.continues and runner.family.wiring in ("prefix", "cross"):
        raise InputError("This model cannot go on with an answer that has begun.", "End with the user's message.")
    if not runner.family.keeps_history and len(turns) > 1:
        # A follow-up is still about the latest pictures, and this model has no other way to see them.
        pictures = next((turn.pictures for turn in reversed(turns) if turn.pictures), ())
        prompt, _ = fit(replace(request, turns=(Turn.of("user", turns[-1].text, pictures),), schema=None), runner)
        return prompt, [Notice("This model keeps no history: it sees only your last message and the latest picture.")]

    @cache
    def prompt_from(start: int) -> Prompt:
        return runner.prompt(replace(request, turns=turns[start:]))

    wanted = limit if request.think and request.sampling.max_tokens is None else request.sampling.limit
    room = limit - max(min(wanted, limit // 4), 1)
    if len(prompt_from(0)) <= room:
        return prompt_from(0), []
    starts = [0] + [index for index, turn in enumerate(turns) if index and turn.role == "user"]
    if request.tools and request.tool_choice == "auto" and turns[-1].role != "tool":
        # Some clients offer dozens of tools unasked. They must not push out the picture that the chat is about.
        latest = [at for at in starts if any(turn.pictures for turn in turns[at:])][-1:]
        bare = replace(request, tools=())
        if latest and len(runner.prompt(replace(bare, turns=turns[latest[0] :]))) <= room < len(prompt_from(latest[0])):
            prompt, notices = fit(replace(bare, schema=None), runner)
            return prompt, [_without_tools(limit), *notices]

    def first_within(tokens: int) -> int:
        return starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: len(prompt_from(at)) <= tokens)]

    # Each new start costs a prefill of the whole context. So a quarter of it goes at a time, counted from the chat's
    # beginning, unless that would take the latest picture or leave too little.
    start = first_within(room)
    lasting = first_within(room - (room - len(prompt_from(0))) % max(limit // 4, 1))
    pictured = [any(turn.pictures for turn in turns[index:]) for index in (start, lasting)]
    if len(prompt_from(lasting)) >= room // 2 and pictured[0] == pictured[1]:
        start = lasting
    prompt = prompt_from(start)
    if len(prompt) >= limit:
        raise _too_big(prompt, limit)
    return prompt, [_dropped(turns[:start], limit)] if start else []


def _too_big(prompt: Prompt, limit: int) -> InputError:
    pictured = sum(slot.layout.tokens for slot in prompt.slots)
    share = f", {pictured:,} of them for pictures," if pictured else ""
    return InputError(
        f"This message needs {len(prompt):,} tokens{share} and the model's context holds {limit:,} with the answer.",
        "Use --detail low, send fewer pictures, or choose a document's pages with --pages."
        if pictured > len(prompt) / 2
        else "Send less text.",
    )


def _without_tools(limit: int) -> Notice:
    return Notice(
        f"The tools and the picture do not both fit in {limit:,} tokens, so the model is not shown the tools."
    )


def _dropped(turns: tuple[Turn, ...], limit: int) -> Notice:
    pictures = sum(len(turn.pictures) for turn in turns)
    what = f"the first {len(turns)} turns" if len(turns) > 1 else "the first turn"
    if pictures:
        what += f", with {counted(pictures, 'picture')}"
    return Notice(f"The chat has outgrown the context of {limit:,} tokens, so the model no longer sees {what}.")
