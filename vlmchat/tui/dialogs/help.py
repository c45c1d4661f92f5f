"""The list of commands and keys."""

from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.widgets import Static

from vlmchat.tui import styles, text
from vlmchat.tui.commands import COMMANDS, EDITING_KEYS
from vlmchat.tui.dialogs.base import Dialog


class Help(Dialog[None]):
    DEFAULT_CSS = styles.beside(__file__)

    def __init__(self) -> None:
        super().__init__("Help", ("↑↓", "scroll"))
        self.add_class("large")

    def body(self) -> ComposeResult:
        with VerticalScroll():
            yield Static("Drag a picture into the window, type a question, and press Enter.", classes="explanation")
            for each in COMMANDS:
                keys = text.line(f"{each.usage:<17}", "$text-primary") + text.line(each.key)
                yield _row(keys, each.help, "command")
            yield Static()
            for names, meaning in EDITING_KEYS:
                yield _row(text.line(names), meaning, "editing")


def _row(keys: Content, meaning: str, kind: str) -> HorizontalGroup:
    return HorizontalGroup(Static(keys, classes="keys"), Static(text.line(meaning), classes="meaning"), classes=kind)
