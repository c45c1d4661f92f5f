"""The next message: its words and its pictures."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from textual import on, work
from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.message import Message

from vlmchat.chat.failures import explained
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import PictureCost
from vlmchat.pictures import limits, paths
from vlmchat.request import Picture, Region, Turn
from vlmchat.tui import text
from vlmchat.tui.backdrop import Backdrop
from vlmchat.tui.chat import sources
from vlmchat.tui.chat.completion import Arguments
from vlmchat.tui.chat.layout import Layout, Places, turn_of
from vlmchat.tui.chat.prompt import Prompt
from vlmchat.tui.chat.suggestions import Suggestions
from vlmchat.tui.chat.tray import Attachment, Tray
from vlmchat.tui.commands import BY_NAME, numbered
from vlmchat.tui.pictures.listing import as_folder, dragged_folder


class Composer(VerticalGroup, Backdrop):
    """Attaching and sending happen strictly in the order asked for, so no question overtakes its picture."""

    @dataclass
    class Submitted(Message):
        """The composer is empty by now. Whoever turns the message down calls `restore`."""

        turn: Turn
        notices: tuple[str, ...]
        """What was said when its pictures were attached."""

    @dataclass
    class Commanded(Message):
        name: str
        argument: str

    @dataclass
    class PicturesChanged(Message):
        pass

    @dataclass
    class Said(Message):
        message: str | VlmchatError

    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        self.prompt = Prompt(arguments)
        self.tray = Tray()
        self._in_order = asyncio.Lock()
        self._failures = 0
        self._picked = ""
        self._notices: dict[str, tuple[str, ...]] = {}
        """By the hash of each picture that they came with."""
        self._set_aside: Turn | None = None
        self._places = Places()

    def compose(self) -> ComposeResult:
        yield self.tray
        yield Suggestions()
        yield self.prompt

    def restore(self, turn: Turn) -> None:
        """Put a message back, ahead of whatever has been typed since."""
        self.prompt.put("\n".join(filter(None, (self._places.written(turn), self.prompt.text))))
        if turn.pictures:
            self._hold((*turn.pictures, *self.tray.pictures))

    @property
    def editing(self) -> bool:
        return self._set_aside is not None

    def edit(self, turn: Turn) -> None:
        """Hold an earlier message. The present draft comes back when the edit ends."""
        self._set_aside = self._take()
        self.restore(turn)
        self.prompt.border_title = text.dotted("Editing the last question", text.key("esc", "cancel"))

    def end_edit(self) -> None:
        if self._set_aside is not None:
            self.restore(self._set_aside)
            self._set_aside, self.prompt.border_title = None, ""

    def cancel_edit(self) -> None:
        if self.editing:
            self._take()
            self.end_edit()

    def _take(self) -> Turn:
        turn = Turn.of("user", self.prompt.text, self.tray.pictures)
        self.prompt.put("")
        self._hold(())
        return turn

    @work(group="costs", exclusive=True)
    async def show_costs(self, cost_of: Callable[[Picture], Awaitable[PictureCost | None]]) -> None:
        costs = []
        for attachment in self.tray.attachments:
            costs.append(await cost_of(attachment.picture))
            attachment.show_cost(costs[-1])
        self.tray.show_total(costs)

    def attach_files(self, paths: Iterable[str | Path]) -> None:
        """A folder opens the picker."""
        for path in paths:
            if os.path.isdir(path):  # noqa: PTH112 - never raises
                self._pick(f"{str(path).rstrip('/')}/")
            else:
                self._load(partial(sources.from_file, path))

    def attach_region(self, picture: Picture, region: Region) -> None:
        """It takes the place of the whole picture, if that is still attached."""
        self._load(partial(sources.from_region, picture, region), instead_of=picture)

    def command_image(self, path: str = "") -> None:
        if not path:
            self._pick(self._picked[: self._picked.rfind("/") + 1])
        elif folder := as_folder(path):
            self._pick(folder)
        else:
            self._load(partial(sources.from_argument, path))

    def _pick(self, folder: str) -> None:
        from vlmchat.tui.pictures.picker import FilePicker

        def picked(path: str | None) -> None:
            if path:
                self._picked = path
                self._load(partial(sources.from_file, path))

        if not isinstance(self.app.screen, FilePicker):
            self.app.push_screen(FilePicker(folder, after=self._picked), picked)

    def command_paste(self) -> None:
        self._load(sources.from_clipboard)

    def command_screenshot(self) -> None:
        self._load(sources.from_screenshot)

    def command_remove(self, number: str = "") -> None:
        if number.lower() == "all":
            self._hold(())
        else:
            self._remove(numbered(self.tray.pictures, number, "attachment"))

    @on(Attachment.Unwanted)
    def _unwanted(self, event: Attachment.Unwanted) -> None:
        self._remove(event.attachment.picture)
        self.prompt.focus()

    @on(Prompt.Suggested)
    def _suggested(self, event: Prompt.Suggested) -> None:
        self.query_one(Suggestions).show(event.completions, event.chosen)

    @on(Prompt.Dropped)
    def _dropped(self, event: Prompt.Dropped) -> None:
        self.attach_files(event.paths)

    @on(Prompt.Sent)
    def _sent(self, event: Prompt.Sent) -> None:
        command = re.fullmatch(r"(?s)/([a-zA-Z?]*)(?:\s+(.*?))?\s*", event.text)
        if command is None and (folder := dragged_folder(event.text)):
            self._pick(folder)
        elif command is None:
            failures = self._failures
            pieces: list[str | Path | Picture] = []
            for part in self._places.split(event.text, self.tray.pictures):
                pieces += paths.pieces(part) if isinstance(part, str) else [part]
            if len(pieces) == 1 and (dragged := paths.dragged(event.text)):
                pieces = [*dragged]
            self._send(event.text, self._attach_named(pieces), failures)
        elif (name := command[1].lower()) not in BY_NAME:
            self.restore(Turn.of("user", event.text))
            hint = "Type / to see the commands. To send this as a question, put a space before it."
            self.post_message(self.Said(InputError(f"There is no command /{name}.", hint)))
        elif name == "image":  # Attaching gets in line at once, ahead of a question that follows.
            self.command_image(command[2] or "")
        elif name in ("paste", "screenshot") and not command[2]:
            self._load(sources.from_clipboard if name == "paste" else sources.from_screenshot)
        else:
            self._pass_on(self.Commanded(name, command[2] or ""))

    def _attach_named(self, pieces: Sequence[str | Path | Picture]) -> Layout:
        if all(isinstance(piece, str) for piece in pieces):
            return ["".join(map(str, pieces))]
        flags = sources.without_flags(" ".join(piece for piece in pieces if isinstance(piece, str)))[1]
        layout: Layout = []
        for piece in pieces:
            if isinstance(piece, str):
                layout.append(sources.without_flags(piece)[0])
            elif isinstance(piece, Picture):
                layout.append([piece])
            else:
                layout.append(pictures := list[Picture]())
                self._load(partial(sources.from_file, piece, flags), into=pictures)
        return layout

    @work(group="in order")
    async def _pass_on(self, message: Message) -> None:
        async with self._in_order:
            self.post_message(message)

    @work(group="in order")
    async def _send(self, typed: str, layout: Layout, failures_before: int) -> None:
        """If the message held only paths, attaching them was all that was asked."""
        async with self._in_order:
            turn = turn_of(layout, self.tray.pictures)
            try:
                limits.check_message(len(turn.pictures), turn.text)
            except VlmchatError as error:
                self._fail(error)
            if self._failures != failures_before:
                self.restore(Turn.of("user", typed))
            elif turn.text or not typed.strip():
                notices = dict.fromkeys(text for each in turn.pictures for text in self._notices.get(each.sha256, ()))
                self.post_message(self.Submitted(turn, tuple(notices)))
                self._hold(())

    @work(group="in order")
    async def _load(
        self, load: Callable[[], sources.Found], instead_of: Picture | None = None, into: list[Picture] | None = None
    ) -> None:
        async with self._in_order:
            self.prompt.border_subtitle = text.line("Attaching…")
            try:
                limits.check_message(len(self.tray.pictures) + (instead_of is None))
                found, notices = await asyncio.to_thread(load)
                pictures = (*(each for each in self.tray.pictures if each != instead_of), *found)
                limits.check_message(len(pictures))
            except Exception as error:
                self._fail(explained(error))
            else:
                self._hold(pictures)
                if into is not None:
                    into += found
                self._notices |= {each.sha256: notices for each in found}
                for notice in notices:
                    self.post_message(self.Said(notice))
            self.prompt.border_subtitle = ""

    def _fail(self, error: VlmchatError) -> None:
        self._failures += 1
        self.post_message(self.Said(error))

    def _remove(self, picture: Picture) -> None:
        self._hold(tuple(each for each in self.tray.pictures if each != picture))

    def _hold(self, pictures: tuple[Picture, ...]) -> None:
        if pictures != self.tray.pictures:
            self.tray.hold(pictures)
            self.post_message(self.PicturesChanged())
