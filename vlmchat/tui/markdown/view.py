"""One widget for a whole answer.

Textual's own Markdown makes five widgets of each list item and makes them all anew for every piece appended to the
list, so keys lag behind a fast model. This one keeps finished lines and draws only those in view.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from textual import work
from textual.cache import LRUCache
from textual.content import Content
from textual.geometry import Region, Size
from textual.selection import Selection
from textual.strip import Strip
from textual.style import Style

from vlmchat.tui.backdrop import Growing
from vlmchat.tui.markdown.pace import Pace

if TYPE_CHECKING:
    from vlmchat.tui.markdown.document import Document


BLANK = Content("")


class MarkdownView(Growing):
    """It draws no border and no padding."""

    def __init__(self, text: str = "", *, classes: str | None = None) -> None:
        super().__init__(classes=classes)
        self.text = text
        self.auto_links = False
        self._finished = True
        self._document: Document | None = None
        self._behind = self._following = False
        self._pace = Pace()
        self._strips: LRUCache[tuple[int, int], tuple[Content, Strip]] = LRUCache(200)

    def append(self, piece: str) -> None:
        self.text += piece
        self._changed(finished=False)

    def finish(self) -> None:
        self._changed(finished=True)

    def _changed(self, *, finished: bool) -> None:
        self._finished, self._behind = finished, True
        if not self._following:
            self._following = True
            self._follow()

    @work(group="markdown")
    async def _follow(self) -> None:
        """Parsing and colouring run in a thread, so that no key waits for a long table or a lexer's first use."""
        while self._behind:
            while not self._finished and (wait_s := self._pace.wait_s()) > 0:
                await asyncio.sleep(wait_s)
            self._behind, started, before = False, time.monotonic(), self._document
            if before:
                now = await asyncio.to_thread(before.grown, self.text, finished=self._finished)
                if self._document is before:  # Otherwise the width has changed, and all is laid out anew.
                    self._document = now
                    self._redraw(before.lines, now.lines)
            elif self.display:
                self.refresh(layout=True)
            self._pace.drew(started)
        self._following = False

    def _redraw(self, before: Sequence[Content], now: Sequence[Content]) -> None:
        if len(before) != len(now):
            self.refresh(layout=True)
        elif changed := [y for y, line in enumerate(now) if not line.is_same(before[y])]:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def _at_width(self, width: int) -> "Document":
        from vlmchat.tui.markdown.document import Document

        if self._document is None or self._document.width != width:
            self._document = Document(width).grown(self.text, finished=self._finished)
        return self._document

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._at_width(width).lines) if self.text else 0

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Textual's own way styles each line again whenever the widget grows."""
        if not self.is_attached:  # It stays in the picture until the next layout.
            return [Strip.blank(crop.width, self.visual_style.rich_style)] * crop.height
        width, filters, background = self.size.width, self.get_line_filters(), self.background_colors[1]
        lines, selection = self._at_width(width).lines, self.text_selection
        strips = []
        for y in crop.line_range:
            line = lines[y] if y < len(lines) else BLANK
            if selection and (span := selection.get_span(y)):
                selected = Style.from_styles(self.screen.get_component_styles("screen--selection"))
                line = line.stylize(selected, span[0], None if span[1] == -1 else span[1])
            drawn = self._strips.get((y, width))
            if drawn is None or not drawn[0].is_same(line):
                style = self.visual_style
                strip = Strip(line.render_segments(style)).adjust_cell_length(width, style.rich_style)
                for each in filters:
                    strip = strip.apply_filter(each, background)
                drawn = self._strips[y, width] = line, strip
            strips.append(drawn[1].crop(crop.x, crop.right))
        return strips

    def render_line(self, y: int) -> Strip:
        """Only the mouse asks for this, to learn which character it is on."""
        return self.render_lines(Region(0, y, self.size.width, 1))[0].apply_offsets(0, y)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        lines = self._at_width(self.size.width).lines
        return selection.extract("\n".join(line.plain.rstrip() for line in lines)), "\n"
