"""What the transcript is made of: questions, answers and notes."""

from collections.abc import Sequence
from itertools import groupby

from textual.app import ComposeResult
from textual.containers import HorizontalScroll, VerticalGroup
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from vlmchat.errors import VlmchatError
from vlmchat.events import Box, Done, Progress, Text
from vlmchat.request import Picture, Turn
from vlmchat.text import counted
from vlmchat.tui import text
from vlmchat.tui.backdrop import Backdrop
from vlmchat.tui.bar import Bar
from vlmchat.tui.markdown.view import MarkdownView
from vlmchat.tui.pictures.pane import legend
from vlmchat.tui.pictures.preview import Preview

ENDINGS = {
    "stopped": "Stopped.",
    "loop": "Ended because it went in circles.",
    "length": "Cut off at the token limit (/set max_tokens N) or the end of the context.",
}
LONGEST_SHOWN = 4000
"""Characters of a question. The rest of a pasted document would only bury the chat."""
_MARGINS = 6
"""Columns beside a turn's pictures in a chat of one column."""


class Note(Static):
    def __init__(self, message: str | VlmchatError) -> None:
        if isinstance(message, str):
            super().__init__(text.paragraph(text.for_the_app(message)))
        else:
            super().__init__(text.failure(message), classes="error")


class Gallery(HorizontalScroll, can_focus=False):
    """Pictures side by side, each above its name if they are `named`."""

    def __init__(self, pictures: Sequence[Picture], boxes: tuple[Box, ...] = (), *, named: bool = True) -> None:
        super().__init__()
        self._pictures, self._boxes, self._named = pictures, boxes, named
        self._within = 0, 0

    def _room(self, width: int) -> tuple[int, int]:
        height = self.app.size.height
        return max(16, width // len(self._pictures) - 2), max(4, min(height - 12, height // 2))

    def compose(self) -> ComposeResult:
        self._within = columns, _ = self._room(self.size.width or self.app.size.width - _MARGINS)
        for picture in self._pictures:
            with VerticalGroup(classes="figure"):
                yield Preview(picture, self._boxes, within=self._within)
                if self._named:
                    yield Static(text.line(picture.name).truncate(columns, ellipsis=True), classes="caption")

    def on_resize(self) -> None:
        if self.size.width and self._room(self.size.width) != self._within:
            self.refresh(recompose=True)


class Question(VerticalGroup):
    def __init__(self, turn: Turn, earlier: Sequence[Picture] = ()) -> None:
        """Without pictures of its own, it is about the `earlier` ones."""
        super().__init__()
        self.turn = turn
        self._about = [*dict.fromkeys(turn.pictures or earlier)]

    def compose(self) -> ComposeResult:
        about, label = self._about, Bar(classes="label")
        names = ", ".join(each.name or "a picture" for each in about) if len(about) < 3 else f"{len(about)} pictures"
        label.show(
            text.dotted(text.line("You", "bold $text-primary"), text.line(names and f"about {names}", text.MUTED)),
            Content(""),
        )
        yield label
        interleaved = self.turn != Turn.of(self.turn.role, self.turn.text, self.turn.pictures)
        for are_pictures, parts in groupby(self.turn.parts, lambda part: isinstance(part, Picture)):
            run = Turn(self.turn.role, tuple(parts))
            if are_pictures:
                yield Gallery(run.pictures, named=len(about) > 1)
                if interleaved:  # It holds their place while the pictures are in the pane.
                    yield Static(text.line(", ".join(each.name for each in run.pictures)), classes="place")
            elif words := run.text:
                hidden = len(words) - LONGEST_SHOWN
                rest = f" … and {counted(hidden, 'more character')}" if hidden > 0 else ""
                yield Static(text.paragraph(words[:LONGEST_SHOWN]) + text.line(rest, text.MUTED))


class Reasoning(VerticalGroup):
    """Folded until it is clicked."""

    def __init__(self, thoughts: str) -> None:
        self.view = MarkdownView(thoughts)
        super().__init__(Static("▸ Reasoning", classes="folded"), Static("▾ Reasoning", classes="unfolded"), self.view)

    def on_click(self) -> None:
        self.toggle_class("open")


class AnswerView(VerticalGroup, Backdrop):
    """Give it a stored answer's text, or `add` pieces to it; then `finish` it."""

    def __init__(
        self, model: str, words: str = "", reasoning: str = "", after: Sequence[Widget] = (), done: Done | None = None
    ) -> None:
        super().__init__()
        self._label = Bar(classes="label")
        self.name_model(model, done)
        self._after = after
        self.view = MarkdownView(words)
        self.reasoning = Reasoning(reasoning) if reasoning else None
        self._activity: Static | None = None

    def compose(self) -> ComposeResult:
        yield self._label
        if self.reasoning:
            yield self.reasoning
        yield self.view
        yield from self._after

    def name_model(self, model: str, done: Done | None = None) -> None:
        self._model = model
        speed = (
            f"{done.first_token_s:.{1 + (done.first_token_s < 1)}f} s"
            + f" · {done.tokens_per_s:.0f} tok/s" * bool(done.tokens_per_s)
            if done
            else ""
        )
        self._label.show(
            text.line(text.model_name(model) or "Model", "bold $text-secondary"), text.line(speed, text.MUTED)
        )

    def show_progress(self, event: Progress) -> None:
        activity = text.line(f"{event.label}… ")
        self.show_activity(activity + text.bar(event.done, event.total, 12) if event.total else activity)

    def show_activity(self, activity: Content | None) -> None:
        """What is going on while no words come."""
        if activity is not None and self._activity is None:
            self._activity = Static(activity, classes="activity")
            self.mount(self._activity)
        elif self._activity is not None and activity is not None:
            self._activity.update(activity, layout=False)
        elif self._activity is not None:
            self._activity.remove()
            self._activity = None

    def add(self, piece: Text) -> None:
        if not piece.reasoning:
            self.view.append(piece.text)
            self.show_activity(None)
        elif self.reasoning:
            self.reasoning.view.append(piece.text)
        else:
            self.reasoning = Reasoning(piece.text)
            self.mount(self.reasoning, before=self.view)
            self.show_activity(text.line("Thinking…"))

    def finish(self, after: Sequence[Widget] = (), done: Done | None = None) -> None:
        self.name_model(self._model, done)
        self.show_activity(None)
        self.mount_all(after)
        self.view.finish()
        if self.reasoning:
            self.reasoning.view.finish()


def afterword(ending: str, boxes: tuple[Box, ...], pictures: Sequence[Picture]) -> list[Widget]:
    """What follows an answer: the places that it points at, and why it is not whole."""
    widgets: list[Widget] = []
    if pointed_at := [each for each in dict.fromkeys(pictures) if any(b.picture_sha256 == each.sha256 for b in boxes)]:
        widgets.append(VerticalGroup(Gallery(pointed_at, boxes), Static(legend(boxes)), classes="boxes"))
    if ending:
        widgets.append(Static(ENDINGS[ending], classes="ending"))
    return widgets
