"""`vlmchat transcribe`: PDFs, scans and photos as Markdown."""

import asyncio
import os
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vlmchat import files, paths
from vlmchat.cli.options import choice_options, detail_option, is_given, typed
from vlmchat.cli.output import Reporter, follow, notice
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Notice, Progress, Ready
from vlmchat.request import Detail, ModelOptions, Pages, Picture, Request, Sampling
from vlmchat.text import counted, one_line, printable
from vlmchat.validation import Count

if TYPE_CHECKING:
    from vlmchat.chat.service import ChatService
    from vlmchat.documents.model import Model
    from vlmchat.documents.transcription import Written


@click.command()
@click.argument("names", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("-o", "--out", metavar="OUT.md", type=click.Path(path_type=Path), help="Write here, and not to stdout.")
@click.option("--overwrite", is_flag=True, help="Replace OUT.md if it exists.")
@click.option("--pages", metavar="1-3", help="The pages of each PDF or TIFF, such as 2 or 1,4-6.")
@typed("--max-tokens", kind=Count, metavar="N", help="The most that a model writes of a page (default 4096).")
@detail_option
@choice_options
def transcribe(
    names: tuple[str, ...],
    out: Path | None,
    overwrite: bool,
    pages: str | None,
    max_tokens: int | None,
    detail: Detail,
    choice: ModelOptions,
) -> None:
    """Write PDFs, scans or photos out as Markdown, with a mark before each page.

    A PDF's own text is taken where it shows, and an OCR model reads the rest. -m has a vision-language model read every
    page instead, which suits handwriting and formulas. With --out, a stopped run goes on when the command is repeated.

    \b
      vlmchat transcribe contract.pdf -o contract.md
      vlmchat transcribe paper.pdf -o paper.md -m ibm-granite/granite-docling-258M
    """
    from vlmchat.documents.transcription import PAGE_TOKENS
    from vlmchat.pictures import load

    if out:
        _check_out(out, overwrite)
    documents = []
    for name in names:
        document, notices = load.pages_of(name, pages)
        documents.append(document)
        for text in notices:
            notice(text)
        if out and document.file.path == str(out.resolve()):
            raise InputError(f"--out would overwrite {out}, which is being read.", "Give it another name.")
    template = Request((), detail=detail, sampling=Sampling(max_tokens or PAGE_TOKENS, temperature=0))
    journal = out and out.with_name(f"{out.name}.part")
    try:
        written = asyncio.run(_run(documents, choice, template, journal))
    except KeyboardInterrupt:
        notice("Stopped. The same command goes on with the pages that are left." if out else "Stopped.")
        raise
    flawed = [page for page in written if page.flaw]
    if out and journal:
        files.write_atomic(out, "\n".join(page.markdown for page in written).encode(errors="replace"))
        if not flawed:
            journal.unlink(missing_ok=True)
        notice(f"Wrote {counted(len(written), 'page')} to {out}.")
    if flawed:
        raise VlmchatError(
            one_line(f"Incomplete, and marked so: {'; '.join(page.mark for page in flawed[:20])}")
            + (f" and {len(flawed) - 20:,} more." if len(flawed) > 20 else "."),
            "Try a larger model with -m, or a higher --max-tokens if a page was cut off."
            + " With --overwrite and the same reader, only those pages are done again." * bool(out),
        )


def _check_out(out: Path, overwrite: bool) -> None:
    if out.is_dir() or not paths.writable(out.parent):
        raise InputError(f"--out cannot write {out}.", "Choose another place.")
    if os.path.lexists(out) and not overwrite:
        raise InputError(f"{out} exists already.", "Give another name, or add --overwrite.")


async def _run(documents: list[Pages], choice: ModelOptions, template: Request, path: Path | None) -> list["Written"]:
    from vlmchat.chat.service import ChatService
    from vlmchat.documents import extraction, transcription
    from vlmchat.documents.attached import numbers_of
    from vlmchat.documents.scans import Ocr
    from vlmchat.families.transcription import DOCLING

    named = any(map(is_given, ("model", "url"))) or (is_given("backend") and choice.is_remote)
    journal = transcription.Journal(path, f"{choice.model} {template.detail}" if named else "default")
    total, told = sum(len(numbers_of(document)) for document in documents), set[str]()
    written: list[Written] = []
    async with ChatService() as service, aclosing(Ocr(choice.offline)) as ocr:
        with Reporter() as report:
            reader = _ModelReader(service, choice if named else replace(choice.local(), model=DOCLING), template)
            at_once = transcription.AT_ONCE
            if not named:
                await follow(ocr.prepare())
            elif (await reader.load()).device.startswith("cuda"):
                at_once = transcription.GPU_AT_ONCE

            async def without_ocr(page: Picture) -> tuple[str, str]:
                tell(f"{DOCLING} reads the scanned pages in its place, far more slowly. Check what it writes.")
                return await reader.read(page)

            def tell(text: str) -> None:
                if text not in told:
                    report(Notice(text))
                told.add(text)

            read = reader.read if named else partial(extraction.extract, ocr=ocr, without_ocr=without_ocr)
            report(Progress("read", "Transcribing", 0, total))
            async with aclosing(transcription.transcribe(documents, read, journal, at_once)) as pages:
                async for page in pages:
                    for text in page.notices:
                        tell(text)
                    if path is None:
                        report.clear()
                        print("\n" * bool(written) + printable(page.markdown), end="", flush=True)
                    written.append(page)
                    report(Progress("read", "Transcribing", len(written), total))
    return written


class _ModelReader:
    """Reads pages with a language model, which is loaded when first needed."""

    def __init__(self, service: "ChatService", choice: ModelOptions, template: Request) -> None:
        self._service, self._choice, self._template = service, choice, template
        self._loading: asyncio.Task[Model] | None = None

    def load(self) -> "asyncio.Task[Model]":
        self._loading = self._loading or asyncio.create_task(self._load())
        return self._loading

    async def _load(self) -> "Model":
        from vlmchat.families.transcription import is_untaught, writes_doctags

        ready = await follow(self._service.load(self._choice))
        assert isinstance(ready, Ready)
        model = await self._service.loaded_model(self._choice, ready, background=True)
        if writes_doctags(model.family) and not is_given("detail"):  # They place text by the tiles that they know.
            self._template = replace(self._template, detail="high")
        if is_untaught(model.family):
            notice(
                f"{one_line(ready.model)} was not trained to transcribe, and may leave out or make up much of a page."
                " Leave out -m for a reader that was."
            )
        return model

    async def read(self, page: Picture) -> tuple[str, str]:
        from vlmchat.documents.transcription import read_with

        return await read_with(await self.load(), self._template, page)
