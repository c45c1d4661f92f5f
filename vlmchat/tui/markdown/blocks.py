"""Markdown text to styled lines of a given width.

A model's answer is often a transcript of a picture, so nothing in it may vanish: line breaks, indents and
backslashes stay, HTML and link definitions are ordinary text, lists and headings show the marks that were written, and
a link shows its address. That holds for code and sums without a fence too.
"""

import re
import textwrap
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode as Node
from textual.content import Content

BLANK = Content("")
INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike"}
CODE = ("fence", "code_block")


@dataclass(frozen=True)
class Block:
    """A paragraph, table, code block or the like, or one item of a list."""

    node: Node
    first_line: int

    @property
    def is_item(self) -> bool:
        return self.node.type == "list_item"


_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["reference", "newline", "escape", "entity"])
_PARSER.parse("Its rules are compiled at first use, which two threads must not share.")


def parse(source: str) -> list[Block]:
    nodes: list[Node] = []
    for node in Node(_PARSER.parse(source)).children:
        if node.type == "table":
            _keep_extra_cells(node, source.split("\n"))
        nodes += node.children if node.type.endswith("_list") else [node]
    return [Block(node, node.map[0]) for node in nodes if node.map]


def _keep_extra_cells(table: Node, source_lines: list[str]) -> None:
    """The parser drops the cells that a row has beyond its header's. They join the row's last cell."""
    for row in (row for section in table.children for row in section.children):
        assert row.map
        written = re.split(r"(?<!\\)\|", source_lines[row.map[0]].strip().removeprefix("|").removesuffix("|"))
        if extra := "".join(f" │ {cell.strip()}" for cell in written[len(row.children) :]):
            row.children[-1].children.append(Node([Token("text", "", 0, content=extra)], create_root=False))


def code_blocks(source: str) -> list[str]:
    return [token.content.removesuffix("\n") for token in _PARSER.parse(source) if token.type in CODE]


def lines(node: Node, width: int, *, finished: bool = True) -> list[Content]:
    """Code is coloured only once it is `finished`: a lexer cannot go on from where it stopped."""
    width = max(width, 4)
    match node.type:
        case "paragraph":
            return _wrap(_inline(node), width)
        case "heading":
            mark = Content.styled(f"{node.markup} " * node.markup.startswith("#"), "$foreground 40%")
            return _wrap(mark + _inline(node).stylize("bold $text-primary"), width)
        case "hr":
            return [Content.styled("─" * width, "$foreground 25%")]
        case "fence" | "code_block":
            return _code(node, width, finished)
        case "table":
            return _table(node, width)
        case "blockquote":
            bar = Content.styled("▎ ", "$text-secondary")
            return [bar + line for line in _children(node, width - 2, finished)]
        case "list_item":
            marker = f"{node.info}{node.markup} " if node.info or node.markup != "*" else "• "
            first, *rest = _children(node, width - len(marker), finished) or [BLANK]
            return [Content.styled(marker, "$text-primary") + first, *(line.pad_left(len(marker)) for line in rest)]
    return _children(node, width, finished)


def _children(node: Node, width: int, finished: bool) -> list[Content]:
    result: list[Content] = []
    for child in node.children:
        if result and "list" not in child.type:
            result.append(BLANK)
        result += lines(child, width, finished=finished)
    return result


def _wrap(text: Content, width: int) -> list[Content]:
    fits = text.cell_length <= width and "\n" not in text.plain and "\t" not in text.plain
    return [text] if fits else text.wrap(width)


def _inline(node: Node) -> Content:
    match node.type:
        case "text":
            return Content(node.content)
        case "code_inline":
            return Content.styled(node.content, "$text-accent")
    text = BLANK.join(_inline(child) for child in node.children)
    if node.type in ("link", "image"):
        address = str(node.attrs.get("href") or node.attrs.get("src") or "")
        return text.stylize("underline") + Content.styled("" if address == text.plain else f" ({address})", "dim")
    if node.type not in INLINE_STYLES:
        return text
    return text.stylize(INLINE_STYLES[node.type]) if _is_emphasis(node) else node.markup + text + node.markup


def _is_emphasis(node: Node) -> bool:
    """Not in `__init__` or `2*a*b`. Models emphasise with stars, and before a word."""
    before = node.previous_sibling
    return "_" not in node.markup and not (before and re.fullmatch(r"[A-Za-z0-9)\]]", before.content[-1:]))


def _code(node: Node, width: int, finished: bool) -> list[Content]:
    source = node.content.removesuffix("\n").expandtabs(4)
    if node.type == "code_block":
        source = textwrap.indent(source, "    ")
    code = Content(source)
    if finished and (language := node.info.split()):
        from textual.highlight import highlight

        code = highlight(source, language=language[0])
    folded = [part for line in code.split(allow_blank=True) for part in line.fold(width - 2)]
    return [line.pad(1, width - 1 - line.cell_length).stylize_before("on $surface") for line in folded]


def _table(node: Node, width: int) -> list[Content]:
    rows = [[_inline(cell) for cell in row.children] for section in node.children for row in section.children]
    rows[0] = [cell.stylize("bold") for cell in rows[0]]
    to_right = ["right" in str(cell.attrs.get("style")) for cell in node.children[0].children[0].children]
    widths = [max(1, *(cell.cell_length for cell in column)) for column in zip(*rows, strict=True)]
    room = width - 3 * (len(widths) - 1)
    if room < 2 * len(widths):  # More columns than a grid can hold: a wrapped line for each row loses nothing.
        return [line for row in rows for line in _wrap(Content(" │ ").join(row), width)]
    while sum(widths) > room:
        widths[widths.index(max(widths))] -= 1

    divider = Content.styled(" │ ", "$foreground 25%")
    result = []
    for row in rows:
        cells = [_wrap(cell, cell_width) for cell, cell_width in zip(row, widths, strict=True)]
        for y in range(max(map(len, cells))):
            parts = [cell[y] if y < len(cell) else BLANK for cell in cells]
            result.append(divider.join(map(_align, parts, widths, to_right)))
        if row is rows[0]:
            result.append(Content.styled("─┼─".join("─" * each for each in widths), "$foreground 25%"))
    return result


def _align(text: Content, width: int, to_right: bool) -> Content:
    spare = max(0, width - text.cell_length)
    return text.pad_left(spare) if to_right else text.pad_right(spare)
