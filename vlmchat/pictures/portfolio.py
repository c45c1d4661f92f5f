"""A PDF portfolio as one document, whose pages are those of the files in it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from io import BytesIO
from typing import IO

from vlmchat.pictures import limits
from vlmchat.pictures.selection import format_pages
from vlmchat.pictures.source import Layer, Page, PageText, Source, UnusableError, some_of
from vlmchat.request import Region
from vlmchat.text import human_size, one_line

Opener = Callable[[IO[bytes], str], AbstractContextManager[Source]]


@contextmanager
def open_portfolio(cover: Source | None, members: Iterable[tuple[str, bytes]], opener: Opener) -> Iterator[Source]:
    """A member that is no picture or PDF is left out and named."""
    with ExitStack() as stack:
        opened, left_out, size_bytes = [], [], 0
        for name, data in members:
            if (size_bytes := size_bytes + len(data)) > limits.MAX_FILE_BYTES:
                raise UnusableError(
                    f"it is a PDF portfolio whose files pass the limit of {human_size(limits.MAX_FILE_BYTES)}",
                    "Save the ones that you need from a PDF reader, and attach those.",
                )
            try:
                opened.append((one_line(name), stack.enter_context(opener(BytesIO(data), name))))
            except UnusableError as error:
                left_out.append(f"{one_line(name)} ({error.cause})")
        if not opened:
            raise UnusableError(
                f"it is a PDF portfolio with no file that can be read: {some_of(left_out)}",
                "Save its files from a PDF reader, and export them as PDF.",
            )
        yield _joined([("its cover", cover), *opened] if cover else opened, left_out)


def _joined(members: list[tuple[str, Source]], left_out: list[str]) -> Source:
    pages: list[tuple[str, Source, int]] = []
    contents, inner = [], []
    for name, source in members:
        indices = range(source.count) if source.unit == "page" else [source.main]
        numbers = format_pages(range(len(pages) + 1, len(pages) + len(indices) + 1))
        contents.append(f"{name} (page{'s' * (len(indices) > 1)} {numbers})")
        inner += [f"holds {name}, which {clause}" for clause in source.notices]
        pages += [(name, source, index) for index in indices]

    def read(index: int, crop: Region | None) -> Page:
        name, source, inner_index = pages[index]
        try:
            page = source.read(inner_index, crop)
        except UnusableError as error:
            raise UnusableError(f"its page {index + 1} is from {name}, and {error.cause}", error.hint) from error
        return replace(page, member=name, notices=tuple(f"holds {name}, which {clause}" for clause in page.notices))

    def text(index: int, visible_only: bool) -> PageText:
        _, source, inner_index = pages[index]
        return source.text(inner_index, visible_only)

    def layer(index: int) -> Layer:
        _, source, inner_index = pages[index]
        return source.layer(inner_index)

    notices = [f"is a PDF portfolio of {some_of(contents)}", *inner]
    notices += [f"also holds files that the model does not see: {some_of(left_out)}"] * bool(left_out)
    return Source(read, len(pages), "page", notices=tuple(notices), text=text, layer=layer)
