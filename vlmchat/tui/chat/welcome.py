"""What an empty chat shows: how to begin, and on a first run, the model to fetch."""

from textual.containers import Vertical
from textual.content import Content
from textual.style import Style
from textual.widgets import Static

from vlmchat.models import catalogue
from vlmchat.request import Picture
from vlmchat.text import human_size
from vlmchat.tui import text
from vlmchat.tui.backdrop import Backdrop
from vlmchat.tui.chat import ideas
from vlmchat.tui.chat.starters import TALL, Starters
from vlmchat.tui.pictures.preview import Preview

HEADING = text.line("vlmchat", "bold $text-primary")
LOGO = Content("\n").join(
    text.line(left, "$primary") + text.line(right, "$secondary")
    for left, right in [
        ("      █       ", "     █          ▄ "),
        ("█   █ █ █▀█▀▄ ", "▄▀▀▀ █▀▀▄ ▄▀▀█ ▀█▀"),
        (" ▀▄▀  █ █ █ █ ", "▀▄▄▄ █  █ ▀▄▄█  ▀▄"),
    ]
)
TIPS = (("drag", "a picture here"), ("ctrl+o", "pick a file"), ("ctrl+v", "paste"), ("/", "commands"))


class Welcome(Vertical, Backdrop):
    def __init__(self) -> None:
        self._preview, self.starters = Preview(), Starters()
        self._words, self._ideas = Static(id="words"), Static(id="ideas")
        super().__init__(self._preview, self._words, self._ideas, self.starters, classes="tips")

    def on_mount(self) -> None:
        self.show_tips()

    def _heading(self, words: str) -> Content:
        name = LOGO + "\n\n" if self.app.size.height >= TALL else HEADING + "  "
        return name + text.line(words)

    def show_tips(self) -> None:
        self._show(
            self._heading("Ask about your pictures."), text.dotted(*(text.key(*tip) for tip in TIPS)), state="tips"
        )

    def show_attached(self, pictures: tuple[Picture, ...]) -> None:
        """The picture, or while that is in the pane, the suggested questions."""
        lines = [text.line("Ask anything, or try one of these", "bold"), Content("")]
        for number, idea in enumerate(ideas.questions(pictures), 1):
            choose = Style.from_meta({"@click": f"screen.obey('suggest', '{number}')"})
            lines.append(text.line("▸ ", "$text-accent") + text.line(idea + "…" * idea.endswith(" ")).stylize(choose))
        self._ideas.update(
            Content("\n").join([*lines, Content(""), text.key("f6", "fills in the next, and enter asks it")])
        )
        keys = text.dotted(text.key("f6", "suggests a question"), text.key("ctrl+g", "zooms, or asks about a region"))
        self._show(keys, picture=pictures[-1], state="picture")

    def show_offer(self, model: str, recommended: catalogue.Entry | None) -> None:
        entry, starter = catalogue.find(model), catalogue.find(catalogue.STARTER)
        offers = [_offer("enter", model, entry, "best for this machine" if entry == recommended else "")]
        if starter and starter != entry:
            offers.append(_offer("f5", starter.name, starter, ""))
        self._show(
            self._heading("Ask about your pictures. They stay on this machine."),
            text.line("First it needs a model. You can type a question while that downloads."),
            *offers,
            text.line("f2     ", "bold $text-accent") + text.line("See all models"),
        )

    def _show(self, *paragraphs: Content, picture: Picture | None = None, state: str = "") -> None:
        self._words.update(Content("\n\n").join(paragraphs))
        if self.classes != set(state.split()):  # Setting them styles all of it again.
            self.set_classes(state)
        if picture != self._preview.picture:
            self._preview.show(picture)


def _offer(key: str, model: str, entry: catalogue.Entry | None, remark: str) -> Content:
    name = text.line(f"{key:<7}", "bold $text-accent") + text.line("Download ") + text.line(model, "bold")
    if entry is None:
        return name
    facts = text.dotted(name, human_size(entry.download_bytes), text.line(remark, "$text-success"))
    return Content("\n").join([facts, *(line.pad_left(7) for line in text.line(entry.good_at, text.MUTED).wrap(62))])
