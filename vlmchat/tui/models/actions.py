"""What the keys of the Models screen do. Each may give the name of a row to move to."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import get_args

from textual.screen import Screen

from vlmchat.chat import trtllm_check
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Event, Notice, Report
from vlmchat.models import cleanup, engines
from vlmchat.provision.threads import reported
from vlmchat.request import Weights
from vlmchat.text import human_size
from vlmchat.tui import remedies, text
from vlmchat.tui.dialogs.log import LogDialog
from vlmchat.tui.dialogs.questions import AskLine, Pick, confirmed
from vlmchat.tui.models.survey import Row, Survey, proper_name
from vlmchat.tui.session import Session

TRTLLM = "TensorRT-LLM set-up"
"""The name of its job, which gets a row like a model's."""
WEIGHTS = {
    "auto": "what suits the back end",
    "full": "unquantized: the most exact, and the largest",
    "8bit": "nearly as exact, in less memory",
    "4bit": "the smallest, at some cost in accuracy",
}


@dataclass
class Actions:
    screen: Screen[None]
    session: Session
    survey: Survey
    row: Row

    async def _may_try(self) -> bool:
        verdict, name = self.row.verdict, self.row.name
        if verdict is None or verdict.fits or verdict.needs is None or name in self.session.forced:
            return True
        return await remedies.confirm_too_big(self.screen.app, self.session, name, verdict.reason)

    async def use(self) -> None:
        if await self._may_try():
            to_the_chat = bool(self.row.model) or not self.session.installed
            self.session.use(self.session.local_choice_for(self.row.name), at_once=self.row.has_engine)
            if to_the_chat:
                self.screen.dismiss()

    async def download(self) -> None:
        if self.row.name == TRTLLM:
            await self.trtllm()
        elif await self._may_try():
            self.session.fetch(self.row.name)

    async def cancel(self) -> None:
        self.session.jobs.cancel(self.row.name)

    async def add(self) -> str | None:
        explanation = "A Hugging Face id such as owner/model or owner/model:Q4_K_M, a model's folder, or a GGUF file:"
        typed = await self.screen.app.push_screen_wait(AskLine("Add a model", explanation))
        if not typed:
            return None
        name = await asyncio.to_thread(proper_name, typed)
        self.session.fetch(name)
        return name

    async def remove(self) -> None:
        row, app = self.row, self.screen.app
        local = row.model is not None and row.model.reference is None
        whole = "Take it off the list; its folder stays" if local else "The model and its engines"
        options = [f"{whole} ({human_size(row.disk_bytes)})"]
        options += [f"Only the {row.engine_name(e)} ({human_size(e.size_bytes)})" for e in row.built]
        index = await app.push_screen_wait(Pick("Remove", [*map(text.line, options)])) if row.built else 0
        if index:
            freed = await asyncio.to_thread(cleanup.remove_engine, row.built[index - 1])
        elif index == 0 and await confirmed(app, "Remove?", f"{row.name}\n\n{options[0]}.", "Remove"):
            freed = await asyncio.to_thread(cleanup.remove_model, row.name)
            await self.session.removed(row.name)
        else:
            return
        text.toast(app, f"Removed. That freed {human_size(freed)}.")

    async def log(self) -> None:
        from vlmchat.backends.trtllm import setup

        if self.row.name == TRTLLM:
            path = setup.log_file()
        else:
            target = await self.session.service.target(self.session.local_choice_for(self.row.name))
            if target is None or not (path := engines.build_log(target)).exists():
                raise InputError(f"{self.row.name} has no build log yet.", "A build writes one, after the download.")
        self.screen.app.push_screen(LogDialog(path))

    async def backend(self) -> None:
        problems: dict[str, str | None] = {}
        for state in self.survey.backends:
            if problems.get(state.backend, "") is not None:  # It is enough that it works on one device.
                problems[state.backend] = state.problem
        remarks = {"auto": "the fastest that works here"} | {name: why or "available" for name, why in problems.items()}
        await self._choose("backend", "Back end", remarks)

    async def weights(self) -> None:
        await self._choose("weights", "Weights", {name: WEIGHTS[name] for name in get_args(Weights)})

    async def _choose(self, key: str, heading: str, remarks: dict[str, str]) -> None:
        options = [text.line(f"{name:<14}", "bold") + text.line(remark, text.MUTED) for name, remark in remarks.items()]
        names, now = [*remarks], getattr(self.session.settings, key)
        dialog = Pick(heading, options, names.index(now) if now in names else 0)
        if (index := await self.screen.app.push_screen_wait(dialog)) is not None:
            self.session.change(**{key: names[index]})

    async def trtllm(self) -> str | None:
        from vlmchat.backends.trtllm import setup

        def install_and_check(report: Report) -> None:
            setup.install(report)
            try:
                trtllm_check.prove(trtllm_check.MODEL, report, lambda finding: report(Notice(finding)))
            except VlmchatError as error:
                hint = f"{error.hint} `vlmchat setup trtllm` checks again, and writes a report.".strip()
                raise VlmchatError(f"TensorRT-LLM is installed, but its check failed. {error.cause}", hint) from error

        async def install() -> AsyncGenerator[Event, None]:
            async with aclosing(reported(install_and_check)) as items:
                async for item in items:
                    if item is not None:
                        yield item

        explanation = (
            f"This installs TensorRT-LLM in an environment of its own. It needs about {human_size(setup.NEEDED_BYTES)}"
            f" of disk, and you can chat meanwhile. Then it downloads {trtllm_check.MODEL}, checks its answers, and"
            " times it against the cuda back end."
        )
        if not await confirmed(self.screen.app, "Set up TensorRT-LLM?", explanation, "Install"):
            return None
        self.session.jobs.start(TRTLLM, install())
        return TRTLLM
