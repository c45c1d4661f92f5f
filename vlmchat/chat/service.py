"""`ChatService`: it hands each request to the provider that its options name, and checks what comes back."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from vlmchat.chat.provider import Local, Provider
from vlmchat.errors import InputError
from vlmchat.events import Done, Events, Notice, PictureCost, Progress, Ready, Text
from vlmchat.request import Detail, ModelOptions, Picture, Request, ResolvedModel, ToolCall

if TYPE_CHECKING:
    from vlmchat.documents.model import Model


class ChatService:
    """Its generators raise `VlmchatError`, and cancel the real work when they are closed or cancelled."""

    def __init__(self) -> None:
        self._local = Local()
        self._remote: Provider | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._local.aclose()
        if self._remote:
            await self._remote.aclose()

    def _provider(self, choice: ModelOptions) -> Provider:
        if not choice.is_remote:
            return self._local
        if self._remote is None:
            from vlmchat.backends.remote.client import Remote  # imports the HTTP stack

            self._remote = Remote()
        return self._remote

    def load(self, choice: ModelOptions) -> Events:
        """Fetch, build and load as needed. The last event is `Ready`."""
        return self._provider(choice).load(choice)

    async def answer(
        self, choice: ModelOptions, request: Request, *, background: bool = False, keep_text: bool = False
    ) -> Events:
        """The events of `load`, then `Text` and last `Done`. With a schema, only a valid answer reaches `Done`.

        Background requests let people's questions go first. `keep_text` lets a long document's text be stored.
        """
        for notice in await asyncio.to_thread(_check, request):
            yield notice
        demands = request.tools if request.tool_choice == "required" else request.schema
        choice, schema, text = choice.suited_to(request.sampling, demands), request.schema, []
        if any(picture.origin for turn in request.turns for picture in turn.pictures):
            answering = self._about_documents(choice, request, background, keep_text)
        else:
            answering = self._provider(choice).answer(choice, request, background=background)
        async with aclosing(answering) as events:
            async for event in events:
                if isinstance(event, ToolCall):
                    schema = None
                elif schema is not None and isinstance(event, Text) and not event.reasoning:
                    text.append(event.text)
                elif schema is not None and isinstance(event, Done):
                    from vlmchat.chat.schema import check_answer

                    check_answer(schema, "".join(text), event)
                yield event

    async def _about_documents(self, choice: ModelOptions, request: Request, background: bool, keep: bool) -> Events:
        from vlmchat.documents.answering import Answering

        async with aclosing(self.load(choice)) as events:
            async for event in events:
                yield event
        assert isinstance(event, Ready)
        model = await self.loaded_model(choice, event, background=background)
        async with aclosing(Answering(request, model, keep=keep, offline=choice.offline).events()) as events:
            async for event in events:
                yield event

    async def loaded_model(self, choice: ModelOptions, ready: Ready, *, background: bool = False) -> "Model":
        """For work that asks many times after one `load`. Its answers leave out the events of loading."""
        from vlmchat.documents.model import Model

        async def ask(request: Request) -> Events:
            loaded = False
            async with aclosing(self._provider(choice).answer(choice, _bare(request), background=background)) as events:
                async for event in events:
                    if loaded or (isinstance(event, Progress) and event.stage != "load"):
                        yield event
                    loaded = loaded or isinstance(event, Ready)

        return await asyncio.to_thread(Model.of, ask, await self.target(choice), ready.context_tokens)

    def build(self, choice: ModelOptions, *, again: bool = False, check: bool = False) -> Events:
        """Fetch a local model and build its engine, unless that is there and `again` is false.

        `check` then compares the engine with the reference. The result comes as `Text`, and a failure is raised.
        """
        return self._local.build(choice, again=again, check=check)

    async def prefill(self, choice: ModelOptions, request: Request) -> None:
        """Prefill a request whose last turn has its pictures but not yet its text. A server is sent nothing.

        It gives way to a question, downloads and builds nothing, and leaves any failure for the question to report.
        """
        if not (choice.is_remote or any(picture.is_cover for turn in request.turns for picture in turn.pictures)):
            await self._local.prefill(choice.suited_to(request.sampling, request.schema), _bare(request))

    async def target(self, choice: ModelOptions) -> ResolvedModel | None:
        """How the model would run here; `None` when it is not installed, or remote."""
        return None if choice.is_remote else await self._local.target(choice)

    async def cost(self, choice: ModelOptions, picture: Picture, detail: Detail) -> PictureCost | None:
        """`None` when that cannot be known yet."""
        return None if choice.is_remote or picture.is_cover else await self._local.cost(choice, picture, detail)


def _bare(request: Request) -> Request:
    """Without the files behind its pictures."""
    turns = (turn.map_pictures(lambda picture: replace(picture, origin=None)) for turn in request.turns)
    return replace(request, turns=tuple(turns))


def _check(request: Request) -> list[Notice]:
    if all(turn.role != "user" for turn in request.turns):
        raise InputError("There is no question to answer.", "Give the conversation a message from the user.")
    if request.schema is None:
        return []
    if request.sampling.beams > 1 or request.sampling.stop:
        raise InputError("A schema cannot be combined with beams or stop strings.", "Leave those out.")
    if request.continues:
        raise InputError("An answer that has begun cannot be held to a schema.", "Leave out one of the two.")
    from vlmchat.chat import schema  # imports the validator and the grammar compiler

    return schema.check(request.schema)
