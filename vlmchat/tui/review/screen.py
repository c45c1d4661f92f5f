"""The review screen. It shows a `Review` and passes keys on to it."""

import asyncio
from dataclasses import replace
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.geometry import clamp
from textual.screen import Screen
from textual.widgets import Static

from vlmchat.chat.batch import reread
from vlmchat.chat.batch.review import Cell, Entry, Review
from vlmchat.chat.batch.row import Row
from vlmchat.chat.meter import Meter
from vlmchat.chat.service import ChatService
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Progress
from vlmchat.text import printable
from vlmchat.tui import styles, text
from vlmchat.tui.bar import Bar
from vlmchat.tui.dialogs.base import Dialog
from vlmchat.tui.pictures.original import show as open_original
from vlmchat.tui.review import looks
from vlmchat.tui.review.card import Card, Editor
from vlmchat.tui.review.pane import Pane
from vlmchat.tui.review.rows import Rows

_PASSING_S = 0.05
"""A row that the cursor leaves sooner is not worth decoding."""
_KEYS = [
    ("↑ ↓  j k", "The row before or after. Also PgUp, PgDn, Home and End"),
    ("← →  tab", "Another field"),
    ("enter  e", "Correct the field. Ctrl+J makes a new line"),
    ("a  space", "Accept the row, and go to the next that is open"),
    ("A", "Open an accepted row again"),
    ("u", "Undo"),
    ("r", "Ask again: more detail, a region, another model"),
    ("t  T", "Take this field, or all, from the second reading"),
    ("z", "Zoom. Shift and the arrows move the view"),
    ("o", "Open the file in the system's viewer"),
    ("[ ]", "Turn the page"),
    ("q", "Quit. Every change is saved as you make it"),
]


def _bind(keys: str, action: str) -> Binding:
    """With priority, so that keys typed ahead of the editor's opening go into it."""
    return Binding(keys, action, show=False, priority=True)


class Keys(Dialog[None]):
    def __init__(self) -> None:
        super().__init__("Keys")

    def body(self) -> ComposeResult:
        yield Static(Content("\n").join(text.line(f"{keys:<11}", "bold $text-accent") + what for keys, what in _KEYS))


class ReviewScreen(Screen[None]):
    DEFAULT_CSS = styles.beside(__file__)
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        _bind("up,k", "move(-1)"),
        _bind("down,j", "move(1)"),
        _bind("pageup", "page(-1)"),
        _bind("pagedown", "page(1)"),
        _bind("home", "page(-1000000)"),
        _bind("end", "page(1000000)"),
        _bind("left,shift+tab,h", "field(-1)"),
        _bind("right,tab,l", "field(1)"),
        _bind("enter,e", "edit"),
        _bind("a,space", "accept(True)"),
        _bind("A", "accept(False)"),
        _bind("u,ctrl+z", "undo"),
        _bind("r", "again"),
        _bind("escape", "stop"),
        _bind("t", "take(False)"),
        _bind("T", "take(True)"),
        _bind("z", "zoom"),
        _bind("o", "open"),
        _bind("shift+left", "pan(-1, 0)"),
        _bind("shift+right", "pan(1, 0)"),
        _bind("shift+up", "pan(0, -1)"),
        _bind("shift+down", "pan(0, 1)"),
        _bind("left_square_bracket", "turn(-1)"),
        _bind("right_square_bracket", "turn(1)"),
        _bind("question_mark,f1", "help"),
        _bind("q,ctrl+c", "leave"),
    ]

    def __init__(self, review: Review, service: ChatService, usual: reread.Rereading) -> None:
        super().__init__()
        self._review, self._service, self._usual = review, service, usual
        self._paged = any(len(entry.row.pages) == 1 and entry.row.pages[0] > 1 for entry in review.entries)
        self._rows, self._card = Rows(review.entries, self._paged, review.scored), Card(review.cells)
        self._editor, self._pane = Editor(), Pane()
        self._head, self._foot = Bar(id="head"), Bar(id="foot")
        self._cell = review.cells[0]
        self._editing = self._saving = False
        self._original: reread.Original | None = None
        self._offers: dict[Entry, Row] = {}
        self._asking = self._trouble = ""

    @property
    def _entry(self) -> Entry:
        return self._review.entries[self._rows.cursor]

    def compose(self) -> ComposeResult:
        yield self._head
        with Horizontal():
            with Vertical(id="left"):
                yield self._card
                yield self._editor
                yield self._rows
            yield self._pane
        yield self._foot

    def on_mount(self) -> None:
        self._rows.border_title = text.line("Least sure first" if self._review.scored else "Rows")
        self._go_to(0)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self._editing

    def keep_draft(self) -> None:
        """For when the app ends while a correction is being typed."""
        if self._editing:
            try:
                self._review.correct(self._entry, {self._cell: self._editor.text})
            except InputError:
                self._review.set_aside(self._entry, self._cell, self._editor.text)

    def _go_to(self, index: int) -> None:
        self._rows.cursor = clamp(index, 0, len(self._review.entries) - 1)
        self._cell = self._review.least_sure(self._entry)
        self._original = None
        self._pane.show(())  # The last row's picture must never stand beside this one.
        self._load(self._entry.row)
        self._show()

    @work(exclusive=True, group="picture")
    async def _load(self, row: Row) -> None:
        await asyncio.sleep(_PASSING_S)
        try:
            self._original = await asyncio.to_thread(reread.original, self._review, row)
            self._pane.show(self._original.pictures)
        except VlmchatError as error:
            self._pane.show((), text.failure(error))

    def _show(self) -> None:
        review, entry = self._review, self._entry
        done, count = review.reviewed, len(review.entries)
        name = text.line(looks.name(entry.row, self._paged), "bold")
        self._card.border_title = text.dotted(name, text.line("✓ reviewed" * entry.row.accepted, "$text-success"))
        self._card.show(entry.row, self._cell, self._offers.get(entry))
        self._rows.border_subtitle = text.line(f"{self._rows.cursor + 1:,} of {count:,}", text.MUTED)
        self._rows.refresh()
        state = text.line("not saved", "bold $text-error") if self._trouble else "saving" if review.unsaved else ""
        bar = looks.meter(done / count, 12, "$text-success")
        title = text.dotted(text.line("vlmchat review", "bold $text-primary"), review.results.path.name)
        self._head.show(title, text.dotted(state, text.line(f"{done:,} of {count:,} reviewed ") + bar))
        self._show_keys()

    def _show_keys(self) -> None:
        keys = [("↑↓", "Row"), *[("←→", "Field")] * (len(self._review.cells) > 1), ("enter", "Correct")]
        keys += [("a", "Accept"), ("r", "Ask again")]
        last = [("?", "Keys"), ("q", "Quit")]
        if self._editing:
            keys, last = [("enter", "Save"), ("esc", "Cancel"), ("^j", "New line")], []
        elif self._entry in self._offers and not self._offers[self._entry].failed:
            keys = [("t", "Take it"), *[("T", "Take all")] * (len(self._review.cells) > 1), *keys[1:-1]]
        left = Content("  ").join(text.key(*each) for each in keys)
        if self._asking and not self._editing:
            left, last = text.line(self._asking, "$text-accent"), [("esc", "Stop")]
        self._foot.show(left, Content("  ").join(text.key(*each) for each in last))

    def _changed(self) -> None:
        self._show()
        if not self._saving:
            self._saving = True
            self._save()

    @work(group="save")
    async def _save(self) -> None:
        try:
            while self._review.unsaved:
                await asyncio.to_thread(self._review.save)
            self._trouble = ""
        except VlmchatError as error:
            if self._trouble != str(error):
                text.toast(self, error)
            self._trouble = str(error)
            self.set_timer(3, self._changed)
        self._saving = False
        self._show()

    @on(Rows.Chosen)
    def _chosen(self, event: Rows.Chosen) -> None:
        if not self._editing:
            self.action_move(event.index - self._rows.cursor)

    def action_move(self, step: int) -> None:
        if clamp(self._rows.cursor + step, 0, len(self._review.entries) - 1) != self._rows.cursor:
            self._go_to(self._rows.cursor + step)

    def action_page(self, step: int) -> None:
        self.action_move(step * max(1, self._rows.size.height))

    def action_field(self, step: int) -> None:
        cells = self._review.cells
        self._cell = cells[(cells.index(self._cell) + step) % len(cells)]
        self._show()

    def action_edit(self) -> None:
        self._editor.load_text(printable(self._cell.text(self._entry.row)))
        if self._cell.is_field:
            self._editor.select_all()
        else:
            self._editor.move_cursor(self._editor.document.end)
        self._editor.border_title = text.line(f"Correct {self._cell.name}")
        self._set_editing(True)

    def _set_editing(self, editing: bool) -> None:
        self._editing = self._editor.display = editing
        self.set_focus(self._editor if editing else None)
        self._show_keys()

    @on(Editor.Closed)
    def _edited(self, event: Editor.Closed) -> None:
        try:
            if event.text is not None and self._editing:
                self._review.correct(self._entry, {self._cell: event.text})
        except InputError as error:
            self._foot.show(text.line(error.cause, "$text-error"), text.key("esc", "Cancel"))
        else:
            self._set_editing(False)
            self._changed()

    def action_accept(self, accepted: bool) -> None:
        self._review.accept(self._entry, accepted)
        if accepted and (following := self._review.next_open(self._rows.cursor)) is not None:
            self._go_to(following)
        elif accepted:
            text.toast(self, "Every row is reviewed.")
        self._changed()

    def action_undo(self) -> None:
        if entry := self._review.undo():
            self.action_move(self._review.entries.index(entry) - self._rows.cursor)
            self._changed()

    @work(exclusive=True, group="answer")
    async def action_again(self) -> None:
        from vlmchat.tui.review import again

        entry, original, meter = self._entry, self._original, Meter()

        def tell(event: Progress | None = None) -> None:
            step = f": {event.label} {meter.figures(event)}".rstrip() if event else "…"
            self._asking = f"Asking again about {entry.row['file']}{step}"
            self._show_keys()

        try:
            original = original or await asyncio.to_thread(reread.original, self._review, entry.row)
            if settled := await again.settle(self.app, self._usual, original, self._pane.page, self._cell):
                how, pictures = settled
                self._usual = replace(self._usual, question=self._usual.question or how.question)
                tell()
                request = how.request(self._review, pictures)
                self._offers[entry] = await reread.reread(self._service, how.choice, request, tell)
                if entry is not self._entry:
                    text.toast(self, f"The second reading of {entry.row['file']} is there.")
        except VlmchatError as error:
            self._offers[entry] = Row({"error": str(error)})
            if entry is not self._entry:
                text.toast(self, error)
        finally:
            self._asking = ""
        self._show()

    def action_stop(self) -> None:
        if self._asking:
            self.workers.cancel_group(self, "answer")
            self._asking = ""
        else:
            self._offers.pop(self._entry, None)
        self._show()

    def action_take(self, everything: bool) -> None:
        if offer := self._offers.get(self._entry):
            cells: list[Cell] = self._review.cells if everything else [self._cell]
            self._review.take(self._entry, offer, cells)
            self._changed()

    def action_zoom(self) -> None:
        self._pane.zoom()

    async def action_open(self) -> None:
        try:
            if self._original:
                await asyncio.to_thread(open_original, self._original.pictures[self._pane.page], self._original.path)
        except VlmchatError as error:
            text.toast(self, error)

    def action_pan(self, right: int, down: int) -> None:
        self._pane.pan(right, down)

    def action_turn(self, step: int) -> None:
        self._pane.turn(step)

    def action_help(self) -> None:
        self.app.push_screen(Keys())

    def action_leave(self) -> None:
        self.app.exit()
