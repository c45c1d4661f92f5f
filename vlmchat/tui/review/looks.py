"""How a row's state and a field's confidence are drawn."""

from textual.content import Content

from vlmchat.chat.batch.row import Row
from vlmchat.tui import text

SELECTED = "$block-cursor-foreground on $block-cursor-background"


def selected(line: Content, width: int, no_color: bool) -> Content:
    return line.truncate(width, ellipsis=True, pad=True).stylize_before("reverse" if no_color else SELECTED)


def _colour(confidence: float) -> str:
    return "$text-error" if confidence < 0.5 else "$text-warning" if confidence < 0.85 else "$text-success"


def percent(confidence: float) -> Content:
    return text.line(f"{confidence:4.0%}", _colour(confidence))


def meter(share: float, cells: int, colour: str = "") -> Content:
    filled = round(share * cells)
    return text.line("━" * filled, colour or _colour(share)) + text.line("─" * (cells - filled), "$foreground 25%")


def sign(row: Row) -> Content:
    if row.accepted:
        return text.line("✓", "$text-success")
    if row.corrections or row.rewritten:
        return text.line("✎", "$text-primary")
    if row.failed:
        return text.line("✗", "$text-error")
    return text.line("!", "bold $text-warning") if row.marks or row.flaw else text.line(" ")


def name(row: Row, paged: bool) -> str:
    """`paged` if rows are about single pages."""
    return row["file"] + (f" p. {row.pages[0]}" if paged and len(row.pages) == 1 else "")
