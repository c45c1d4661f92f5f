"""The guided tour: the picture on one side and a live chat about it on the other. It never opens the history."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalGroup, VerticalScroll
from textual.screen import Screen

from vlmchat.chat.failures import explained
from vlmchat.chat.reply import Reply
from vlmchat.chat.service import ChatService
from vlmchat.demo.script import Step, Tour
from vlmchat.events import Notice, Progress, Ready, Text
from vlmchat.request import ModelOptions, Picture, Request, Turn
from vlmchat.tui import text
from vlmchat.tui.bar import Bar
from vlmchat.tui.base import HERE, BaseApp
from vlmchat.tui.chat.status import StatusLine
from vlmchat.tui.chat.turns import AnswerView, Note, Question, afterword
from vlmchat.tui.dialogs.questions import AskLine
from vlmchat.tui.pictures.pane import PicturePane, has_room

READING_S, READING_S_PER_WORD = 4.0, 0.3
"""How long an answer stays when the tour runs unattended."""


class TourScreen(Screen[None]):
    # A presenter's clicker sends Page Down and Page Up.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space,enter,right,pagedown", "next"),
        Binding("left,pageup,backspace", "back"),
        Binding("a", "ask"),
        Binding("up", "scroll(-1)"),
        Binding("down", "scroll(1)"),
        Binding("f7", "turn(-1)"),
        Binding("f8", "turn(1)"),
        Binding("q,ctrl+c", "app.quit"),
    ]

    def __init__(self, tour: Tour, choice: ModelOptions, service: ChatService, loop: bool) -> None:
        super().__init__()
        self._tour, self._choice, self._service, self._unattended = tour, choice, service, loop
        self._index = 0
        self._chat: tuple[Turn, ...] = ()
        self._heading = ""
        self._pane = PicturePane()

    def compose(self) -> ComposeResult:
        yield Bar(id="heading")
        with Vertical(id="stage"):
            yield self._pane
            yield VerticalScroll(VerticalGroup(id="talk"), can_focus=False)
        yield StatusLine()
        yield Bar(id="keys")

    async def on_mount(self) -> None:
        self.query_one(StatusLine).show_model(self._choice.model, None)
        await self._go(0)

    @property
    def _following(self) -> int:
        return (self._index + 1) % len(self._tour.steps)

    async def action_next(self) -> None:
        await self._go(self._following)

    async def action_back(self) -> None:
        """To the latest earlier step that begins a chat, since a follow-up means nothing alone."""
        await self._go(max((n for n, step in enumerate(self._tour.steps[: self._index]) if step.pictures), default=0))

    def on_resize(self) -> None:
        self.set_class(has_room(self.size), "beside")

    def action_turn(self, step: int) -> None:
        self._pane.turn_to(self._pane.index + step)

    def action_scroll(self, lines: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=lines, animate=False)

    def action_ask(self) -> None:
        async def asked(question: str | None) -> None:
            if question:
                await self._play(Step(question))

        self.app.push_screen(AskLine("Your own question", "Ask anything about the picture."), asked)

    async def _go(self, index: int) -> None:
        self._index, step = index, self._tour.steps[index]
        self._heading = step.title or ("" if step.pictures else self._heading)
        title = text.dotted(text.line(self._tour.title, "bold"), self._heading)
        self.query_one("#heading", Bar).show(title, text.line(f"{index + 1} of {len(self._tour.steps)}"))
        onwards = text.key("space", "next" if self._following else "start again")
        keys = text.dotted(onwards, text.key("←", "back"), text.key("a", "ask your own"), text.key("q", "quit"))
        self.query_one("#keys", Bar).show(keys, text.line("looping" if self._unattended else "", text.MUTED))
        await self._play(step)

    async def _play(self, step: Step) -> None:
        self.workers.cancel_group(self, "answer")
        talk = self.query_one("#talk")
        if step.pictures:
            talk.remove_children()
            self._pane.show(step.pictures)
        request, answer = self._tour.request(self._chat, step), AnswerView(self._choice.model)
        self._chat = request.turns
        await talk.mount(Question(Turn.of("user", step.question, step.pictures), _pictures(request)), answer)
        self.query_one(VerticalScroll).anchor()
        self._answer(request, answer)

    @work(group="answer")
    async def _answer(self, request: Request, answer: AnswerView) -> None:
        reply, failed = Reply(), False
        try:
            await self._stream(request, answer, reply)
        except Exception as error:
            failed = True
            self.query_one("#talk").mount(Note(explained(error)))
        finally:
            if answer.is_attached:
                boxes = reply.done.boxes if reply.done else ()
                ending = "stopped" if reply.done is None and (reply.text or not failed) else ""
                answer.finish(afterword(ending, boxes, _pictures(request)), reply.done)
        coming = self._tour.steps[self._following]
        if coming.pictures:
            self._prefill(coming)
        if self._unattended:
            await asyncio.sleep(READING_S + READING_S_PER_WORD * len(reply.text.split()))
            while not self.is_active:  # Someone is typing a question.
                await asyncio.sleep(1)
            self.call_later(self.action_next)

    async def _stream(self, request: Request, answer: AnswerView, reply: Reply) -> None:
        talk, status = self.query_one("#talk"), self.query_one(StatusLine)
        answer.show_activity(text.line("Looking…"))
        async with aclosing(self._service.answer(self._choice, request)) as events:
            async for event in events:
                reply.add(event)
                match event:
                    case Progress() if not reply.text:
                        answer.show_progress(event)
                    case Notice():
                        talk.mount(Note(event.text))
                    case Ready():
                        status.show_model(self._choice.model, event)
                        answer.name_model(event.model)
                    case Text():
                        answer.add(event)
                        self._chat = (*request.turns, Turn.of("assistant", reply.text))
        assert reply.done
        status.show_model(self._choice.model, reply.ready, reply.done)
        self._pane.show(_pictures(request), reply.done.boxes, reply.seen)
        if reply.warning:
            talk.mount(Note(reply.warning))

    @work(exclusive=True, group="ahead")
    async def _prefill(self, step: Step) -> None:
        """The next picture is encoded while the audience reads, as the chat screen does while the user types."""
        await self._service.prefill(self._choice, self._tour.request((), replace(step, question="")))


def _pictures(request: Request) -> list[Picture]:
    return [picture for turn in request.turns for picture in turn.pictures]


class TourApp(BaseApp):
    CSS_PATH: ClassVar = [*BaseApp.CSS_PATH, HERE / "tour.tcss"]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, tour: Tour, choice: ModelOptions, *, loop: bool, theme: str) -> None:
        super().__init__(theme)
        self._service = ChatService()
        self._first_screen = TourScreen(tour, choice, self._service, loop)

    def get_default_screen(self) -> Screen[None]:
        return self._first_screen

    async def on_unmount(self) -> None:
        await self._service.aclose()
