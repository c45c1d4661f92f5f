"""The chat screen. It wires its regions together, and hands each command to the one that owns it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Sequence
from importlib import import_module
from typing import ClassVar

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.screen import Screen

from vlmchat.chat.failures import explained
from vlmchat.chat.records import Chat
from vlmchat.errors import InputError
from vlmchat.events import PictureCost
from vlmchat.models import catalogue
from vlmchat.request import Picture, Region, Turn
from vlmchat.tui import text
from vlmchat.tui.backdrop import Backdrop
from vlmchat.tui.bar import Keys
from vlmchat.tui.chat import ideas
from vlmchat.tui.chat.composer import Composer
from vlmchat.tui.chat.conversation import ConversationView
from vlmchat.tui.chat.obstacles import STILL_ANSWERING, obstacle
from vlmchat.tui.chat.starters import Card
from vlmchat.tui.chat.status import Activity, StatusLine, TitleBar
from vlmchat.tui.commands import BY_NAME, CHAT_KEYS, COMMANDS, SETTABLE, numbered
from vlmchat.tui.history.messages import ChatChanged, ChatOpened
from vlmchat.tui.history.sidebar import Sidebar
from vlmchat.tui.pictures import graphics, original
from vlmchat.tui.pictures.pane import PicturePane, has_room
from vlmchat.tui.pictures.preview import Preview
from vlmchat.tui.session import Session

SECOND_PRESS_S = 3
SIDEBAR_COLUMNS = 48


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Prompt"
    BLANK = True
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(each.key, f"obey('{each.name}')", each.footer, bool(each.footer), tooltip=each.help, id=each.name)
            for each in COMMANDS
            if each.key
        ),
        Binding("ctrl+c", "interrupt", show=False),
        Binding("escape", "back", show=False),
        Binding("f5", "quick_start", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
    ]

    def __init__(self, session: Session, files: Sequence[str], *, resume: bool | int) -> None:
        super().__init__()
        self.session = session
        self.conversation = ConversationView(session)
        self.sidebar = Sidebar(session)
        self.pane = PicturePane(("^g", "zoom"), ("/open", "original"))
        self.composer = Composer(
            {
                "model": _model_names,
                "compare": _installed_names,
                "theme": lambda: self.app.available_themes,
                "set": lambda: (f"{key} " for key in SETTABLE),
            }
        )
        self._files, self._resume = files, resume
        self._interrupted_at = -math.inf

    def compose(self) -> ComposeResult:
        yield TitleBar()
        with Backdrop(id="stage"):
            yield self.sidebar
            yield self.pane
            yield self.conversation
            yield Activity()
            yield self.composer
        yield StatusLine()
        yield Keys("View", "New", "Chats", "Models", "Attach")

    def on_mount(self) -> None:
        self.session.said.subscribe(self, self.conversation.note)
        self.session.changed.subscribe(self, self._session_changed)
        self.session.saved.subscribe(self, self._show_state)
        self.session.jobs.progressed.subscribe(self, self._show_jobs)
        self.session.jobs.ended.subscribe(self, self._show_state)
        self.composer.prompt.put(graphics.terminal.typed)
        self.composer.prompt.placeholder = "Ask about a picture, or type / for commands"
        self.composer.attach_files(self._files)
        self.call_after_refresh(self._begin)

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        """The first time, every widget has only just been styled."""
        if not self.stack_updates:
            event.refresh_styles = False

    @work
    async def _begin(self) -> None:
        """All that can wait until the first frame is up."""
        await asyncio.to_thread(import_module, "vlmchat.chat.conversation")
        self.run_worker(self.session.open())
        self.conversation.welcome.starters.offer()
        if self._resume:
            await self.sidebar.resume(self._resume)
        self.composer.prompt.earlier[:0] = await self.session.recent_questions()
        await asyncio.to_thread(import_module, "vlmchat.tui.markdown.document")

    def obstacle(self, command: str) -> str:
        return obstacle(command, self.conversation, self.composer.tray.pictures, self.pane.sheets)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "obey":
            return not (BY_NAME[str(parameters[0])].footer and self.obstacle(str(parameters[0])))
        return action != "quick_start" or self.session.installed is False

    def action_obey(self, name: str, argument: str = "") -> None:
        """A command takes effect at once, ahead of a question typed after it. Only what it awaits runs later."""
        owners = (self, self.composer, self.conversation, self.app)
        method = next(method for owner in owners if (method := getattr(owner, f"command_{name}", None)))
        try:
            if reason := self.obstacle(name):
                text.toast(self, reason)
            elif argument and not BY_NAME[name].argument:
                self.composer.restore(Turn.of("user", f"/{name} {argument}"))
                raise InputError(f"/{name} takes nothing after it.")
            elif rest := method(argument) if argument else method():
                self._finish_command(rest)
        except Exception as error:
            self.conversation.note(explained(error))

    @work(group="commands")
    async def _finish_command(self, rest: Awaitable[None]) -> None:
        try:
            await rest
        except Exception as error:
            self.conversation.note(explained(error))

    @on(Composer.Commanded)
    def _commanded(self, event: Composer.Commanded) -> None:
        self.action_obey(event.name, event.argument)

    @on(Composer.Said)
    def _said(self, event: Composer.Said) -> None:
        self.conversation.note(event.message)

    @on(Composer.Submitted)
    def _submitted(self, event: Composer.Submitted) -> None:
        turn, session = event.turn, self.session
        if not turn.text and not (turn.pictures and session.installed is not False):
            self.composer.restore(turn)
            self.run_worker(session.usable())
        elif self.conversation.answering:
            self.composer.restore(turn)
            text.toast(self, STILL_ANSWERING)
        else:
            self.conversation.ask(turn, event.notices, instead=self.composer.editing)
            self.composer.end_edit()

    @on(ConversationView.Unanswered)
    def _unanswered(self, event: ConversationView.Unanswered) -> None:
        if event.edited is self.conversation.chat:
            self.composer.edit(event.turn)
        else:
            self.composer.restore(event.turn)

    @on(ChatOpened)
    def _opened(self, event: ChatOpened) -> None:
        if event.chat.id == self.conversation.chat.id:
            self.action_back()
        else:
            self._open(event.chat)

    @on(ChatChanged)
    def _stored_chat_changed(self, event: ChatChanged) -> None:
        if event.chat_id == self.conversation.chat.id and event.title is None:
            self.composer.cancel_edit()
            self.conversation.forget()
        elif event.chat_id == self.conversation.chat.id and event.title:
            self.conversation.chat.title = event.title
        self._show_state()

    def _open(self, chat: Chat | None) -> None:
        self.composer.cancel_edit()
        self.action_back()
        self.conversation.open(chat)
        self._prefill()

    def _session_changed(self, _: None) -> None:
        self.conversation.follow_settings()
        self._prefill()

    @on(Composer.PicturesChanged)
    def _prefill(self) -> None:
        if not self.composer.editing:
            self.conversation.prefill(self.composer.tray.pictures)
        self.composer.show_costs(self._cost_of)
        self._show_state()

    @on(ConversationView.Changed)
    def _conversation_changed(self) -> None:
        if self.composer.tray.pictures and not self.conversation.answering:
            self._prefill()
        self._show_state()

    async def _cost_of(self, picture: Picture) -> PictureCost | None:
        if self.session.installed is None:
            return None
        return await self.session.service.cost(self.session.choice, picture, self.conversation.chat.detail)

    def _show_jobs(self, _: object = None) -> None:
        self.query_one(Activity).show_jobs(self.session.jobs.running.values())

    @on(events.Resize)
    def _resized(self) -> None:
        if self.session.installed is not None:
            self._show_state()

    def _show_state(self, _: object = None) -> None:
        session, conversation = self.session, self.conversation
        self.query_one(TitleBar).show_session(conversation.chat.title, session)
        self.query_one(StatusLine).show_model(session.choice.model, session.ready, conversation.done, session.state)
        conversation.show_welcome(self.composer.tray.pictures)
        self._show_pane()
        self.sidebar.current = conversation.chat.id
        self._show_jobs()
        self.refresh_bindings()

    def _show_pane(self) -> None:
        conversation = self.conversation
        pictures = [*conversation.pictures, *self.composer.tray.pictures]
        taken = SIDEBAR_COLUMNS * self.sidebar.has_class("open")
        offering = self.session.installed is False and not conversation.pictures
        self.set_class(bool(pictures) and not offering and has_room(self.size - Size(taken, 0)), "beside")
        self.pane.set_class(bool(taken), "crowded")
        latest = next((turn.pictures for turn in reversed(conversation.chat.turns) if turn.pictures), ())
        self.pane.show(pictures, conversation.boxes, conversation.seen, self.composer.tray.pictures or latest)

    @on(Card.Chosen)
    def _starter_chosen(self, event: Card.Chosen) -> None:
        self.composer.attach_files([event.path])
        self.composer.prompt.focus()

    def command_new(self) -> None:
        self._open(None)
        self.conversation.welcome.starters.offer()

    def command_suggest(self, number: str = "") -> None:
        """Each press brings the next one."""
        prompt, offered = (
            self.composer.prompt,
            ideas.questions(self.composer.tray.pictures or self.conversation.pictures),
        )
        if prompt.text.strip() and prompt.text not in offered:
            text.toast(self, "A suggestion would replace what you have typed. Ctrl+C clears that.")
        else:
            following = offered.index(prompt.text) + 1 if prompt.text in offered else 0
            prompt.put(numbered(offered, number, "suggestion") if number else offered[following % len(offered)])
        prompt.focus()

    def command_history(self) -> None:
        if self.sidebar.display:
            self.action_back()
        else:
            self.sidebar.open()
            self._show_pane()

    def command_edit(self) -> None:
        assert self.conversation.chat.last_question is not None
        if not self.composer.editing:
            self.composer.edit(self.conversation.chat.turns[self.conversation.chat.last_question])

    def command_system(self, prompt: str = "") -> None:
        if prompt:
            self.command_set(f"system {prompt}")
        else:
            self.composer.restore(Turn.of("user", f"/system {self.conversation.chat.system}"))

    def command_set(self, assignment: str = "") -> None:
        if not assignment:
            self.composer.restore(Turn.of("user", "/set "))
            return
        name, *value = assignment.split(maxsplit=1)
        key, typed = name.lower().replace("-", "_"), "".join(value)
        if key not in SETTABLE:
            raise InputError(f"There is no setting called {key}.", f"Use one of {', '.join(SETTABLE)}.")
        if key in CHAT_KEYS:
            now, how_long = self.conversation.set(key, typed), "in this chat"
            self._prefill()
        else:
            now, how_long = self.session.set(key, typed), "until you quit"
        text.toast(self, f"{key} is reset." if now in (None, "") else f"{key} is now {now}, {how_long}.")

    async def command_view(self) -> None:
        self._view(await self.pane.picture())

    async def command_open(self) -> None:
        await asyncio.to_thread(original.show, await self.pane.picture())

    def command_page(self, number: str = "") -> Awaitable[None] | None:
        if number:
            self.pane.turn_to_page(number)
        else:
            self.pane.turn_to(self.pane.index + 1)
        return self._turned()

    def command_previous(self) -> Awaitable[None] | None:
        self.pane.turn_to(self.pane.index - 1)
        return self._turned()

    def command_cited(self) -> Awaitable[None] | None:
        self.pane.turn_to_cited()
        return self._turned()

    def _turned(self) -> Awaitable[None] | None:
        """Without the pane, the full-size view shows it."""
        return None if self.has_class("beside") else self.command_view()

    @on(Preview.Clicked)
    def _preview_clicked(self, event: Preview.Clicked) -> None:
        self._view(event.picture)

    def _view(self, picture: Picture) -> None:
        from vlmchat.tui.pictures.viewer import Viewer

        def closed(chosen: tuple[Picture, Region] | None) -> None:
            if chosen:
                self.composer.attach_region(*chosen)
            self.composer.prompt.focus()

        at_hand = [sheet.source for sheet in self.pane.sheets if isinstance(sheet.source, Picture)]
        pictures = [*dict.fromkeys([*at_hand, picture])]
        self.app.push_screen(Viewer(pictures, picture, self.conversation.boxes, self._cost_of), closed)

    def action_back(self) -> None:
        if self.sidebar.display:
            self.sidebar.close()
            self._show_pane()
        else:
            self.composer.cancel_edit()
        self.composer.prompt.focus()

    def action_interrupt(self) -> None:
        if selected := self.get_selected_text():
            self.app.copy_to_clipboard(selected)
            self.clear_selection()
            text.toast(self, "Copied the selection.")
        elif self.conversation.answering:
            self.conversation.command_stop()
        elif self.composer.prompt.text:
            self.composer.prompt.put("")
        elif time.monotonic() - self._interrupted_at < SECOND_PRESS_S:
            self.app.exit()
        else:
            self._interrupted_at = time.monotonic()
            text.toast(self, "Press ctrl+c again to quit.")

    def action_quick_start(self) -> None:
        self.session.use(self.session.choice_for(catalogue.STARTER))

    def action_page(self, pages: int) -> None:
        self.conversation.transcript.page(pages)

    def on_paste(self, event: events.Paste) -> None:
        """A file may be dropped while something else has the focus."""
        self.composer.prompt.focus()
        self.composer.prompt.on_paste(event)


def _installed_names() -> list[str]:
    from vlmchat.models import store

    return [model.name for model in store.installed()]


def _model_names() -> list[str]:
    return [*dict.fromkeys([*_installed_names(), *(entry.name for entry in catalogue.entries())])]
