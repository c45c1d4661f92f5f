"""The last question asked of another model, with both answers side by side."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen

from vlmchat.chat.failures import explained
from vlmchat.chat.records import Chat
from vlmchat.errors import InputError
from vlmchat.events import Done, Notice, Progress, Text
from vlmchat.models import store
from vlmchat.request import Turn
from vlmchat.tui import text
from vlmchat.tui.bar import Bar
from vlmchat.tui.chat.turns import AnswerView, Note, Question, afterword
from vlmchat.tui.closing import ClosesOnce
from vlmchat.tui.dialogs.questions import Pick
from vlmchat.tui.pictures.pane import PicturePane
from vlmchat.tui.session import Session

if TYPE_CHECKING:
    from vlmchat.chat.conversation import Exchange

PICTURED_ROWS = 32
"""From this height on, the picture stands above the answers."""


async def compare(app: App[None], session: Session, chat: Chat, done: Done | None, typed: str) -> "Exchange | None":
    """The other model's exchange, if the user wants to keep it. `chat` is not changed."""
    if (model := await _other_model(app, chat.saved[-1].model, typed)) is None:
        return None
    conversation = session.conversation(replace(chat))
    conversation.options, conversation.save = session.local_choice_for(model), lambda chat: None
    exchange = conversation.retry()
    return exchange if await app.push_screen_wait(Comparison(chat, done, exchange)) else None


async def _other_model(app: App[None], answered: str, typed: str) -> str | None:
    if typed:
        return (await asyncio.to_thread(store.require, typed)).name
    names = [model.name for model in await asyncio.to_thread(store.installed) if model.name != answered]
    if not names:
        raise InputError("No other model is installed.", "Download one on the Models screen (F2, then d).")
    options = [text.line(text.model_name(name)) for name in names]
    index = await app.push_screen_wait(Pick("Compare with", options)) if len(names) > 1 else 0
    return None if index is None else names[index]


class Comparison(ModalScreen[bool], ClosesOnce[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,ctrl+c", "dismiss(False)"),
        Binding("enter", "keep"),
        Binding("f7", "turn(-1)"),
        Binding("f8", "turn(1)"),
    ]

    def __init__(self, chat: Chat, done: Done | None, exchange: "Exchange") -> None:
        super().__init__()
        self._exchange, first = exchange, chat.saved[-1]
        self._first = AnswerView(first.model, first.turn.text, first.reasoning, afterword(first.ending, (), ()), done)
        self._second = AnswerView(exchange.options.model)
        self._keys, self._pane = Bar(id="keys"), PicturePane()

    def compose(self) -> ComposeResult:
        title = Bar(id="title")
        title.show(text.line("Compare models", "bold $text-primary"), Content(""))
        yield title
        with Vertical():
            yield self._pane
            yield Question(Turn.of("user", self._exchange.question.turn.text), self._exchange.pictures)
            with Horizontal(id="answers"):
                yield VerticalScroll(self._first)
                yield VerticalScroll(self._second, id="second")
        yield self._keys

    def on_resize(self) -> None:
        self.set_class(bool(self._exchange.pictures) and self.size.height >= PICTURED_ROWS, "beside")

    def on_mount(self) -> None:
        self._pane.show(self._exchange.question.turn.pictures or self._exchange.pictures)
        self._list_keys()
        self._answer()

    def _list_keys(self) -> None:
        keep = [("enter", "keep the right one")] * bool(self._exchange.reply.done and self._exchange.answer)
        keys = [*keep, ("esc", "keep the left one"), ("tab ↑↓", "scroll")]
        self._keys.show(text.dotted(*(text.key(*each) for each in keys)), Content(""))

    @work
    async def _answer(self) -> None:
        exchange, view, column = self._exchange, self._second, self.query_one("#second")
        view.show_activity(text.line("Loading…"))
        try:
            async with aclosing(exchange.events()) as events:
                async for event in events:
                    if isinstance(event, Text):
                        view.add(event)
                    elif isinstance(event, Progress):
                        view.show_progress(event)
                    elif isinstance(event, Notice):
                        column.mount(Note(event.text))
        except Exception as error:
            column.mount(Note(explained(error)))
        else:
            if not exchange.answer:
                column.mount(Note(exchange.reply.warning))
        view.finish(afterword(exchange.answer.ending if exchange.answer else "", (), ()), exchange.reply.done)
        self._list_keys()

    def action_turn(self, step: int) -> None:
        self._pane.turn_to(self._pane.index + step)

    def action_keep(self) -> None:
        if self._exchange.reply.done and self._exchange.answer:
            self.dismiss(True)
