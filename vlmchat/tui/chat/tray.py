"""The pictures that will go with the next question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, HorizontalScroll
from textual.message import Message
from textual.widgets import Static

from vlmchat.events import PictureCost
from vlmchat.request import Picture
from vlmchat.text import counted
from vlmchat.tui import styles, text
from vlmchat.tui.pictures.preview import Preview

_FEW = 2


class Attachment(HorizontalGroup, can_focus=True):
    DEFAULT_CSS = styles.beside(__file__)
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("delete,backspace", "remove", "Remove", key_display="del"),
        Binding("enter", "view", "View"),
        Binding("left", "app.focus_previous", show=False),
        Binding("right", "app.focus_next", show=False),
    ]

    @dataclass
    class Unwanted(Message):
        attachment: "Attachment"

    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        self._facts = Static(classes="facts")
        self.show_cost(None)

    def compose(self) -> ComposeResult:
        yield Preview(self.picture, within=(12, 3))
        yield self._facts
        yield Static("✕", classes="remove")

    def show_cost(self, cost: PictureCost | None) -> None:
        size = f"{self.picture.width}x{self.picture.height}"
        facts = f"\n{size}\n{counted(cost.tokens, 'token') if cost else ''}"
        self._facts.update(text.line(self.picture.name or "Picture") + text.paragraph(facts, text.MUTED))

    def on_click(self, event: events.Click) -> None:
        if event.widget and event.widget.has_class("remove"):
            self.action_remove()

    def action_remove(self) -> None:
        self.post_message(self.Unwanted(self))

    def action_view(self) -> None:
        self.post_message(Preview.Clicked(self.picture))


class Tray(HorizontalScroll, can_focus=False, inherit_bindings=False):
    """`attachments` changes at once, while the widgets follow a moment later."""

    def __init__(self) -> None:
        super().__init__()
        self.attachments: list[Attachment] = []

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(attachment.picture for attachment in self.attachments)

    def hold(self, pictures: tuple[Picture, ...]) -> None:
        """Attachments that stay keep their widgets."""
        unwanted = {attachment.picture: attachment for attachment in self.attachments}
        self.attachments = [
            unwanted.pop(each) if each in unwanted else Attachment(each) for each in dict.fromkeys(pictures)
        ]
        self.remove_children(unwanted.values())
        self.mount_all(attachment for attachment in self.attachments if attachment.parent is None)
        self.sort_children(key=lambda child: self.attachments.index(child) if child in self.attachments else -1)
        self.set_class(bool(pictures), "filled")
        self.show_total([None] * len(self.attachments))
        self._show_last()

    def on_mount(self) -> None:
        # How far it can scroll is known only once the new widgets are laid out, whenever that is.
        self.watch(self, "virtual_size", self._show_last, init=False)

    @on(events.Resize)
    def _show_last(self) -> None:
        self.scroll_to(x=10**6, animate=False)

    def show_total(self, costs: Sequence[PictureCost | None]) -> None:
        """Few fit on the screen at once, so their number and cost stand above them."""
        tokens = counted(sum(cost.tokens for cost in costs if cost), "token") if all(costs) else ""
        self.border_title = text.dotted(counted(len(costs), "picture"), tokens)
        self.set_class(len(costs) > _FEW, "many")
