"""Carrying out plans: the download, the engine's build, and recovery when a load fails all the same."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vlmchat.errors import (
    CheckFailedError,
    DamagedEngineError,
    DamagedModelError,
    InputError,
    TooBigError,
    VlmchatError,
)
from vlmchat.events import Events, Notice, Progress, Ready, Report
from vlmchat.files import DiskError
from vlmchat.models import download, engines, store
from vlmchat.provision.failed import FailedBackends
from vlmchat.provision.plan import Plan, plan, plan_download
from vlmchat.provision.threads import reported
from vlmchat.request import ModelOptions, ResolvedModel
from vlmchat.worker import client
from vlmchat.worker.client import WorkerGoneError
from vlmchat.worker.messages import Build, NoEngineError, UnableError
from vlmchat.worker.pool import Pool

Repair = Literal["verify", "build", "rebuild", "replan"]
_Engine = Callable[[Plan, Repair | None], Events]
"""Sees to a plan's engine."""


@dataclass
class _State:
    """What is known about one `ModelOptions`."""

    plan: Plan | None = None
    ensured: bool = False
    """Whether the plan's engine is known to be there."""
    repair: Repair | None = None
    """What a failure has asked of the next `_ensure`."""
    repairs: int = 0
    """Requests that fail together share one repair. This count tells the later ones that it has been asked for."""
    checks: int = 0
    """How often `_ensure` has begun to look at the model's files."""
    last_passed: int = 0
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)
    ensuring: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Attempt:
    """How far one try of `run` got."""

    repairs: int = 0
    target: ResolvedModel | None = None
    ready: bool = False


class Provisioner:
    """Many questions about one model share one plan, one download and one build."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._failed = FailedBackends()
        self._states: defaultdict[ModelOptions, _State] = defaultdict(_State)

    async def plan(self, options: ModelOptions) -> Plan | None:
        """`None` when the model is not installed."""
        model = await asyncio.to_thread(store.find, options.model)
        return await self._plan(options, model) if model else None

    def run(self, options: ModelOptions, step: Callable[[ResolvedModel], Events]) -> Events:
        """Ensure the model and its engine, and then do `step`, which is tried again if it fails before `Ready`."""
        return self._recovering(options, step, self._missing_engine)

    def build(self, options: ModelOptions, *, again: bool, check: bool) -> Events:
        """A build that the user asked for, which gives a failed back end another chance."""

        def build(made: Plan, repair: Repair | None) -> Events:
            return self._build(made, again or repair == "rebuild", check)

        return self._recovering(options, None, build, move_on=not check)

    async def _recovering(
        self,
        options: ModelOptions,
        step: Callable[[ResolvedModel], Events] | None,
        engine: _Engine,
        *,
        move_on: bool = True,
    ) -> Events:
        """The one retry loop. It makes each repair at most once for a target, so it ends."""
        tried: set[tuple[Repair, ResolvedModel | None]] = set()
        while True:
            attempt = _Attempt()
            try:
                async with aclosing(self._ensure(options, attempt, engine)) as events:
                    async for event in events:
                        yield event
                if step and attempt.target:
                    async with aclosing(step(attempt.target)) as events:
                        async for event in events:
                            attempt.ready = attempt.ready or isinstance(event, Ready)
                            yield event
                return
            except VlmchatError as error:
                untried = (each for each in _repairs(error, move_on) if (each, attempt.target) not in tried)
                repair = None if attempt.ready else next(untried, None)
                if repair is None or (repair == "replan" and not await self._replan(options, attempt.target, error)):
                    raise
                tried.add((repair, attempt.target))
                if repair == "rebuild":
                    yield Notice(f"{error.cause} It is built again.")
            state = self._states[options]
            if attempt.repairs == state.repairs:
                state.repair, state.repairs = repair, state.repairs + 1

    async def _ensure(self, options: ModelOptions, attempt: _Attempt, engine: _Engine) -> Events:
        """Download, plan and build, as far as each is still to do."""
        state = self._states[options]
        checks_before = state.checks
        async with state.ensuring:
            attempt.repairs, repair, state.repair = state.repairs, state.repair, None
            # A check that began while this request waited holds for it too. A batch would otherwise queue here.
            shared = checks_before < state.last_passed == state.checks and engine == self._missing_engine
            if shared and state.plan and state.ensured and not repair:
                attempt.target = state.plan.target
                return
            state.checks += 1
            async with aclosing(self._download(options, verify=repair == "verify")) as items:
                async for item in items:
                    if isinstance(item, store.Model):
                        made = await self._plan(options, item)
                    else:
                        yield item
            attempt.target, state.plan = made.target, replace(made, notices=())
            for text in made.notices:
                yield Notice(text)
            async with aclosing(engine(made, repair)) as events:
                async for event in events:
                    yield event
            state.ensured, state.last_passed = True, state.checks

    def _download(
        self, options: ModelOptions, *, verify: bool
    ) -> AsyncGenerator[Progress | Notice | store.Model, None]:
        """The model comes last. A new one is planned from its small files, and may be refused before any weights."""
        state = self._states[options]

        def pull(report: Report) -> store.Model:
            def check(folder: Path) -> None:
                made = plan_download(options, folder, self._failed)
                made.require_fit(report)
                made.require_consent()
                state.plan, state.ensured = made, False

            offline, trust = options.offline, options.trust_remote_code
            return download.pull(
                options.model, report, offline=offline, check=check, trust_remote_code=trust, verify=verify
            )

        return reported(pull)

    async def _plan(self, options: ModelOptions, model: store.Model) -> Plan:
        """The plan made before, that of a warm worker, or else a new one."""
        state = self._states[options]
        async with state.planning:
            if state.plan is None and (warm := await self._pool.warm_target(options)):
                state.plan, state.ensured = Plan(options, warm), True
            if state.plan is None or not self._holds(state.plan, model):
                state.plan, state.ensured = await asyncio.to_thread(plan, options, model, self._failed), False
            return state.plan

    def _holds(self, made: Plan, model: store.Model) -> bool:
        """Since it was made, the model may have changed, and its back end may have failed, in any process."""
        target = made.target
        if (target.folder, target.revision) != (str(model.folder), model.revision):
            return False
        return made.options.backend != "auto" or not self._failed.reason(target.revision, target.backend, target.device)

    async def _replan(self, options: ModelOptions, target: ResolvedModel | None, error: VlmchatError) -> bool:
        """After a failed build or load: whether another back end takes over."""
        if options.backend != "auto" or target is None:
            return False
        self._failed.pass_over(target, str(error))
        try:
            if await self.plan(options):
                return True
        except VlmchatError:
            pass
        self._failed.resume(target)
        return False

    async def _missing_engine(self, made: Plan, repair: Repair | None) -> Events:
        state = self._states[made.options]
        missing = repair in ("build", "rebuild")
        if not missing and not state.ensured:
            async with aclosing(reported(made.lacks_engine)) as items:
                async for item in items:
                    if isinstance(item, bool):
                        missing = item
                    else:
                        yield item
        if missing:
            state.ensured = False
            async with aclosing(self._build(made, again=repair == "rebuild", check=False)) as events:
                async for event in events:
                    yield event

    async def _build(self, made: Plan, again: bool, check: bool) -> Events:
        """In a worker of its own."""
        target = made.target
        async with aclosing(reported(made.require_fit)) as items:
            async for item in items:
                if item:
                    yield item
        self._failed.forget(target)
        async with aclosing(await client.building(engines.build_log(target))) as builder:
            try:
                async with aclosing(builder.request(Build(target, again, check))) as events:
                    async for event in events:
                        yield event
            except CheckFailedError:
                self._failed.record(target, "It failed its check here.")
                raise
            except VlmchatError as error:
                # A GPU's build takes minutes, which must not be spent anew on every question.
                if (
                    target.device != "cpu"
                    and _is_back_ends_fault(error)
                    and not (check or isinstance(error, InputError))
                ):
                    self._failed.record(target, f"Its build failed here. {error.cause}")
                raise


def _repairs(error: VlmchatError, move_on: bool) -> list[Repair]:
    """What may cure it, the mildest first."""
    if isinstance(error, DamagedModelError):
        return ["verify"]
    repairs: list[Repair] = []
    if isinstance(error, NoEngineError):  # It was removed or spoilt after it was ensured.
        repairs.append("build")
    if isinstance(error, DamagedEngineError):
        repairs.append("rebuild")
    if move_on and _is_back_ends_fault(error):
        repairs.append("replan")
    return repairs


def _is_back_ends_fault(error: VlmchatError) -> bool:
    killed = isinstance(error, WorkerGoneError) and error.killed
    return not (killed or isinstance(error, DiskError | DamagedModelError | TooBigError | UnableError))
