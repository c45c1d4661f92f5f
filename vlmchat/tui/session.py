"""What the screens share: the service, the settings, the model in use and the stored chats. It draws nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from textual.dom import DOMNode
from textual.signal import Signal

from vlmchat import settings
from vlmchat.chat import resuming
from vlmchat.chat.defaults import default_choice, first_model
from vlmchat.chat.failures import explained
from vlmchat.chat.records import Chat
from vlmchat.errors import VlmchatError
from vlmchat.events import Notice, Progress, Ready
from vlmchat.models.catalogue import STARTER, Entry
from vlmchat.request import ModelOptions
from vlmchat.settings import Settings
from vlmchat.tui.models.jobs import BackgroundJob, Jobs

if TYPE_CHECKING:
    from vlmchat.chat.conversation import Conversation
    from vlmchat.chat.history import History
    from vlmchat.chat.service import ChatService

RECALLED_CHATS = 5
WAYS_TO_RUN = ("backend", "device", "weights", "url", "offline")
"""The settings that are also fields of a `ModelOptions`."""


class Session:
    def __init__(self, node: DOMNode, choice: ModelOptions, configured: Settings, *, model_named: bool) -> None:
        """`configured` has the command's flags applied. Without `model_named`, a first run offers the best model."""
        self.choice = choice
        self.settings = replace(configured, **{key: getattr(choice, key) for key in WAYS_TO_RUN})
        self.installed: bool | None = None
        """Whether the chosen model is here; `None` until that is known."""
        self.ready: Ready | None = None
        self.recommended: Entry | None = None
        self.changed = Signal[None](node, "changed")
        self.saved = Signal[None](node, "saved")
        self.said = Signal[str | VlmchatError](node, "said")
        self.failed = Signal[tuple[str, VlmchatError]](node, "failed")
        """A model, and why it could not be fetched, built, loaded or asked."""
        self.jobs = Jobs(node, self.said.publish)
        self.trusted = {choice.model} if choice.trust_remote_code else set()
        self.forced = {choice.model} if choice.force else set()
        """Consent is given for one model and one run of the app."""
        self._node = node
        self._model_named = model_named
        self._looked = asyncio.Event()
        self._wanted = choice.model
        self._saver = ThreadPoolExecutor(1, "save")

    @cached_property
    def service(self) -> "ChatService":
        from vlmchat.chat.service import ChatService

        return ChatService()

    @cached_property
    def history(self) -> "History":
        from vlmchat.chat.history import History

        loop = asyncio.get_running_loop()

        def report(event: Progress | Notice) -> None:
            if isinstance(event, Notice):
                loop.call_soon_threadsafe(self.said.publish, event.text)

        return History(report)

    def new_chat(self) -> Chat:
        return Chat(system=self.settings.system, detail=self.settings.detail)

    def conversation(self, chat: Chat) -> "Conversation":
        from vlmchat.chat.conversation import Conversation

        return Conversation(self.service, self.choice, self.settings, chat, save=self.save)

    @property
    def state(self) -> str:
        """A word for the chosen model while it is not loaded."""
        job = self.jobs.latest.get(self.choice.model)
        if job and job.state == "running":
            return "loading" if self.installed else "getting ready"
        if job and job.error:
            return "failed"
        return "not downloaded: enter fetches it" if self.installed is False else ""

    @property
    def better_model(self) -> str:
        """The recommended model, while the starter stands in for it."""
        on_starter = self.ready is not None and self.ready.model == STARTER
        better = self.recommended.name if self.recommended and on_starter else STARTER
        return "" if better == STARTER or better in self.jobs.running else better

    async def open(self) -> None:
        """Load the model if it is here, and find out which one suits this machine best."""
        if not (self.choice.model or self.choice.is_remote):
            first = await asyncio.to_thread(first_model)
            if not (self.choice.model or self.choice.is_remote):
                self.choice, self._wanted = replace(self.choice, model=first), first
                self.trusted, self.forced = ({name or first for name in each} for each in (self.trusted, self.forced))
        self.installed = await self.is_installed(self.choice)
        if self.installed:
            self._load()
            self._looked.set()
            self.changed.publish(None)
            await self.jobs.latest[self.choice.model].ended.wait()
        self.recommended = await asyncio.to_thread(_recommend, self.choice)
        if not self.installed and not self._model_named and not self.jobs.latest:
            self.choice = self.choice_for(self.recommended.name)
        self._looked.set()
        self.changed.publish(None)

    async def close(self) -> None:
        await asyncio.to_thread(self._saver.shutdown)
        if "service" in vars(self):
            await self.service.aclose()

    async def is_installed(self, choice: ModelOptions) -> bool:
        def find() -> bool:
            from vlmchat.models import store

            return store.find(choice.model) is not None

        with suppress(VlmchatError):  # Fetching it will say what is wrong.
            return choice.is_remote or await asyncio.to_thread(find)
        return False

    def choice_for(self, model: str) -> ModelOptions:
        return replace(self.choice, model=model, trust_remote_code=model in self.trusted, force=model in self.forced)

    def local_choice_for(self, model: str) -> ModelOptions:
        return self.choice_for(model).local()

    async def usable(self) -> bool:
        """Wait for the chosen model's download, build and load. They start if they are not under way."""
        await self._looked.wait()
        if not self.ready and self.choice.model not in self.jobs.running:
            self._load()
        job = None
        while running := self.jobs.running.get(self.choice.model):
            await (job := running).ended.wait()
        return bool(self.installed) and (job is None or job.state == "done")

    def fetch(self, model: str) -> None:
        self.jobs.start(model, self.service.build(self.local_choice_for(model)))

    def use(self, choice: ModelOptions, *, at_once: bool = False) -> None:
        """Unless `at_once`, the present model goes on answering until the new one is downloaded and built."""
        self._wanted = choice.model

        def switch(_: BackgroundJob | None = None) -> None:
            if self._wanted == choice.model:
                self.choice = choice
                self._load(remember=True)

        if at_once or not self.installed or choice.model == self.choice.model or choice.is_remote:
            switch()
        else:
            self.jobs.start(choice.model, self.service.build(choice), switch)

    def again(self, model: str) -> None:
        """Repeat what failed for this model."""
        if model in (self._wanted, self.choice.model):
            self.use(self.choice_for(model))
        else:
            self.fetch(model)

    def _load(self, *, remember: bool = False) -> None:
        choice = self.choice

        def loaded(job: BackgroundJob) -> None:
            if choice == self.choice:
                self.installed, self.ready = True, job.ready
                if choice.backend != self.settings.backend:
                    self.settings = replace(self.settings, backend=choice.backend)
                    self.remember(backend=choice.backend)
                if remember and not choice.is_remote:
                    self.remember(model=choice.model)
                self.changed.publish(None)

        self.ready = None
        self.jobs.start(choice.model, self.service.load(choice), loaded)
        self.changed.publish(None)

    async def removed(self, model: str) -> None:
        """If that was the model in use, go on with another, or offer one."""
        from vlmchat.models import store

        self.jobs.latest.pop(model, None)
        if not await self.is_installed(self.choice) or model == self.choice.model:
            others = [each.name for each in await asyncio.to_thread(store.installed)]
            offer = self.recommended.name if self.recommended else model
            self.choice, self.installed, self.ready = self.choice_for(next(iter(others), offer)), bool(others), None
            if others:
                self._load()
            self.changed.publish(None)

    def change(self, **changes: object) -> None:
        """Store settings and apply them. Raises `VlmchatError`, and then nothing has changed."""
        stored = settings.update(**changes)
        self._apply({key: getattr(stored, key) for key in changes})

    def set(self, key: str, typed: str) -> object:
        """Change a setting until the app ends, or without a value go back to the stored one. Gives the new value."""
        value = settings.checked(key, typed, key) if typed else getattr(settings.load(), key)
        self._apply({key: value})
        return value

    def _apply(self, changes: dict[str, Any]) -> None:
        self.settings = replace(self.settings, **changes)
        choice = replace(self.choice, **{key: value for key, value in changes.items() if key in WAYS_TO_RUN})
        if choice.is_remote != self.choice.is_remote:
            choice = replace(choice, model="" if choice.is_remote else default_choice(backend=choice.backend).model)
            self.choice, self.ready = choice, None
            self._node.run_worker(self.open(), group="open", exclusive=True)
        elif choice != self.choice:
            self.choice = choice
            if self.installed:
                self._load()
        self.changed.publish(None)

    def remember(self, **changes: str) -> None:
        """Store what has already taken effect."""
        try:
            settings.update(**changes)
        except VlmchatError as error:
            self.said.publish(f"This choice lasts only until you quit. {error}")

    def save(self, chat: Chat) -> None:
        """In the background and in order. `close` waits for it."""

        def done(saving: asyncio.Future[None]) -> None:
            if isinstance(error := saving.exception(), Exception):
                resuming.note_unsaved()
                failure = explained(error)
                self.said.publish(VlmchatError(f"This chat is not saved. {failure.cause}", failure.hint))
            self.saved.publish(None)

        if self.settings.save_history:
            asyncio.get_running_loop().run_in_executor(self._saver, self.history.save, chat).add_done_callback(done)
        else:
            resuming.note_unsaved()

    async def recent_questions(self) -> list[str]:
        """Those of the latest stored chats, oldest first."""
        history = self.history

        def read() -> list[str]:
            chats = [history.load(summary.id, with_pixels=False) for summary in reversed(history.list(RECALLED_CHATS))]
            return [turn.text for chat in chats for turn in chat.turns if turn.role == "user" and turn.text]

        with suppress(VlmchatError):  # Saving or listing chats will say what is wrong.
            return await asyncio.to_thread(read) if self.settings.save_history and history.path.exists() else []
        return []

    async def all_saved(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._saver, lambda: None)


def _recommend(choice: ModelOptions) -> Entry:
    from vlmchat.provision import fit
    from vlmchat.tui.models.survey import runtimes_for

    return fit.recommend(runtimes_for(choice))
