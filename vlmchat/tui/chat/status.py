"""The lines around the chat: its title above, and below it the running jobs and the model's figures."""

from collections.abc import Iterable

from textual.content import Content
from textual.widgets import Static

from vlmchat.events import Done, Ready
from vlmchat.tui import text
from vlmchat.tui.bar import Bar
from vlmchat.tui.models.jobs import BackgroundJob
from vlmchat.tui.session import Session

NEARLY_FULL = 0.85
NAME = text.line("vlmchat", "bold $text-primary")


class TitleBar(Bar):
    def on_mount(self) -> None:
        self.show(NAME, Content(""))

    def show_session(self, title: str, session: Session) -> None:
        remark = Content("")
        if session.choice.server:
            remark = text.line(f"pictures go to {session.choice.server}", "$text-warning")
        elif (better := session.better_model) and self.app.size.width >= 70:
            remark = text.line(f"{better} is better, and fits: ", text.MUTED) + text.line("f2", "bold $text-accent")
        unsaved = text.line("" if session.settings.save_history else "not saved", "$text-warning")
        self.show(text.dotted(NAME, title), text.dotted(unsaved, remark))


class StatusLine(Bar):
    _shown: tuple[str, Ready | None, Done | None, str] | None = None

    def on_resize(self) -> None:
        if self._shown:
            self.show_model(*self._shown)

    def show_model(self, model: str, ready: Ready | None, done: Done | None = None, state: str = "") -> None:
        """`state` stands in for the back end and device until the model is `ready`."""
        self._shown = model, ready, done, state
        name = text.line(text.model_name(ready.model if ready else model), "$text-primary")
        roomy = self.app.size.width >= 100
        left = text.dotted(name, *dict.fromkeys([ready.backend, ready.device])) if ready else text.dotted(name, state)
        if ready and roomy and ready.weights != "auto":
            left = text.dotted(left, ready.weights)
        if not (ready and done):
            self.show(left, Content(""))
            return
        used, limit = done.prompt_tokens + done.completion_tokens, ready.context_tokens
        context = f"{used:,}" if not limit else f"{used:,} of {limit:,}" if roomy else f"{used / limit:.0%}"
        figures = text.dotted(
            text.line(f"context {context}", "$text-warning" if 0 < limit * NEARLY_FULL < used else ""),
            f"first{' token' * roomy} {done.first_token_s:.2f} s" * (self.app.size.width >= 70),
            f"{done.tokens_per_s:.0f} {'tokens' if roomy else 'tok'}/s" if done.tokens_per_s else "",
        )
        self.show(left, figures)


class Activity(Static):
    """A line for each download or build. A plain load is over too soon to deserve one."""

    def show_jobs(self, jobs: Iterable[BackgroundJob]) -> None:
        lines = []
        for job in jobs:
            if job.progress and job.progress.stage != "load":
                figures = job.bar(20 if self.app.size.width >= 100 else 8) + text.line(f" {job.figures}", text.MUTED)
                room = max(12, self.app.size.width - figures.cell_length - 4)
                lines.append(text.line(job.progress.label).truncate(room, ellipsis=True) + " " + figures)
        self.set_class(bool(lines), "busy")
        self.update(Content("\n").join(lines))
