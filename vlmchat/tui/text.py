"""Styled text that is never read as markup. All words from users, models, files and errors go through here."""

import re
from pathlib import Path

from textual.content import Content
from textual.dom import DOMNode

from vlmchat.errors import VlmchatError
from vlmchat.text import one_line, printable

MUTED = "$foreground 65%"


def line(text: str, style: str = "") -> Content:
    return Content.styled(one_line(text), style)


def paragraph(text: str, style: str = "") -> Content:
    return Content.styled(printable(text), style)


def tail(words: str, width: int) -> Content:
    """A path's end tells more than its beginning."""
    end = line(words)
    if end.cell_length > width:
        end = end[-width:]
        while end and end.cell_length >= width:
            end = end[1:]
        end = line("…") + end
    return end


def dotted(*parts: str | Content) -> Content:
    """The parts that are not empty, with dots between them."""
    return line(" · ", MUTED).join(line(part) if isinstance(part, str) else part for part in parts if part)


def key(name: str, meaning: str) -> Content:
    return line(name, "bold $text-accent") + line(f" {meaning}", MUTED)


def bar(done: int, total: int, cells: int) -> Content:
    filled = cells * min(done, total) // total
    return line("━" * filled, "$primary") + line("─" * (cells - filled), "$foreground 25%")


def failure(error: VlmchatError) -> Content:
    return paragraph(error.cause, "$text-error") + paragraph(f"\n{for_the_app(error.hint)}" if error.hint else "")


def for_the_app(hint: str) -> str:
    """Hints and notices name flags, which here are commands. Quoted commands stay as they are."""
    flag = r"`[^`]*`|(?<![\w-])--(backend|detail|device|max-tokens|no-think|pages|url|weights)\b"

    def command(found: re.Match[str]) -> str:
        special = {"pages": "/image PATH --pages", "no-think": "/set think off"}
        return special.get(found[1], f"/set {found[1]}") if found[1] else found[0]

    return re.sub(flag, command, hint)


def toast(node: DOMNode, message: str | VlmchatError) -> None:
    if isinstance(message, str):
        node.app.notify(printable(message), markup=False, timeout=3)
    else:
        node.app.notify(printable(str(message)), markup=False, severity="error", timeout=10)


def model_name(model: str) -> str:
    """A folder's own name is enough where room is short."""
    return Path(model).name if Path(model).is_absolute() else model
