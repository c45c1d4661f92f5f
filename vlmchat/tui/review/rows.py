"""The list of rows. Only those in view are drawn, so its length costs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual import events
from textual.content import Content
from textual.geometry import clamp
from textual.message import Message
from textual.reactive import reactive
from textual.widget import Widget

from vlmchat.chat.batch.review import Entry
from vlmchat.chat.batch.row import Row
from vlmchat.tui import text
from vlmchat.tui.review import looks


class Rows(Widget):
    ALLOW_SELECT = False
    cursor = reactive(0)

    @dataclass
    class Chosen(Message):
        index: int

    def __init__(self, entries: Sequence[Entry], paged: bool, scored: bool) -> None:
        super().__init__()
        self._entries = entries
        self._paged = paged
        self._name_cells = max(len(looks.name(entry.row, paged)) for entry in entries)
        self._scored = scored
        self._top = 0

    def render(self) -> Content:
        width, height = self.size
        margin = min(2, max(0, height - 1) // 2)
        self._top = clamp(self._top, self.cursor - height + 1 + margin, self.cursor - margin)
        self._top = clamp(self._top, 0, max(0, len(self._entries) - height))
        lines = []
        for index, entry in enumerate(self._entries[self._top : self._top + height], self._top):
            line = self._line(entry.row, width).truncate(width - 1, ellipsis=True)
            lines.append(looks.selected(line, width, self.app.no_color) if index == self.cursor else line)
        return Content("\n").join(lines)

    def _line(self, row: Row, width: int) -> Content:
        least = min(row.confidence, key=row.confidence.__getitem__, default="")
        score = looks.percent(row.confidence[least]) if least else text.line("    ")
        why = "failed" if row.failed else ", ".join(row.marks) or row.flaw
        about = why or (f"{least}: {row.field(least) or '—'}" if least else " ".join(row["text"][:200].split()))
        room = min(self._name_cells, width * 9 // 20)
        name = text.tail(looks.name(row, self._paged), room).truncate(room, pad=True)
        parts = [text.line(""), looks.sign(row), *[score + " "] * self._scored, name + " "]
        return Content(" ").join([*parts, text.line(about[:200], "$text-warning" if why else text.MUTED)])

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None and self._top + offset.y < len(self._entries):
            self.post_message(self.Chosen(self._top + offset.y))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Chosen(self.cursor + 1))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Chosen(self.cursor - 1))
