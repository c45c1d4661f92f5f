"""`vlmchat ls` and `vlmchat show`. Neither uses the network."""

import shlex
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from vlmchat.backends import registry
from vlmchat.chat.defaults import default_choice
from vlmchat.cli.options import complete_models
from vlmchat.cli.output import Reporter, notice, print_json, print_table
from vlmchat.errors import DamagedModelError, VlmchatError
from vlmchat.families import open_family
from vlmchat.models import catalogue, engines, overview, store
from vlmchat.models.overview import EngineSummary, Summary
from vlmchat.provision import fit
from vlmchat.provision.plan import plan
from vlmchat.request import ModelOptions
from vlmchat.text import human_size, one_line

_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def default_name() -> str:
    """Of the installed model that answers when none is named; empty if there is none."""
    with suppress(VlmchatError):
        model = store.find(default_choice().model)
        return model.name if model else ""
    return ""


def _require_runnable(model: store.Model) -> None:
    plan(ModelOptions(model.name), model)


def _engine(engine: EngineSummary, outdated: bool) -> str:
    return f"{engine.backend} {engine.weights} ({human_size(engine.size_bytes)}{', outdated' * outdated})"


def _is_outdated(summary: EngineSummary) -> bool:
    engine = engines.in_folder(Path(summary.folder))
    return bool(engine and registry.is_outdated(engine))


def _in_a_word(verdict: fit.Verdict) -> str:
    if not verdict.backend:
        return "no back end"
    return "too big" if not verdict.fits else "slow" if verdict.slow else "fits"


def _list_catalogue(present: list[Summary], default: str, as_json: bool) -> None:
    runtimes, room = registry.runtimes(), fit.Room.here()
    best = fit.recommend(runtimes, room).name
    verdicts = {entry.name: fit.judge(entry, runtimes, room) for entry in catalogue.entries()}
    listed = {entry.name: overview.of_entry(entry) for entry in catalogue.entries()}
    listed |= {summary.name: summary for summary in present}
    if as_json:
        print_json(
            [
                asdict(summary) | _fit(verdicts.get(name)) | {"default": name == default, "recommended": name == best}
                for name, summary in listed.items()
            ]
        )
        return
    rows = [["NAME", "SIZE", "HERE", "STATE", "LICENCE", "GOOD AT"]]
    for name, summary in listed.items():
        here = _in_a_word(verdicts[name]) if name in verdicts else ""
        state = summary.state if summary.state != "available" else "gated" if summary.gated else ""
        facts = (
            human_size(summary.size_bytes),
            "best" if name == best else here,
            state,
            summary.licence,
            summary.good_at,
        )
        rows.append([one_line(each or "") for each in (name, *facts)])
    print_table(rows)
    notice(f"The best choice for this machine is {best}. `vlmchat show NAME` gives the numbers for any model.")
    if not all(verdict.backend for verdict in verdicts.values()):
        notice("For those with no back end here, `vlmchat doctor` says what to install.")


def _fit(verdict: fit.Verdict | None) -> dict[str, Any]:
    return {"fits": verdict and verdict.fits, "fit": verdict and verdict.reason}


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Add the catalogue, and how each model fits here.")
@_JSON
def ls(everything: bool, as_json: bool) -> None:
    """List the models on this machine, with their engines, and the vision models of LM Studio and Ollama."""
    with Reporter() as report:
        present = overview.on_disk(report) + overview.elsewhere(_require_runnable)
    default = default_name()
    outdated = [] if as_json else [each for summary in present for each in summary.engines if _is_outdated(each)]
    if everything:
        _list_catalogue(present, default, as_json)
    elif as_json:
        print_json([asdict(summary) | {"default": summary.name == default} for summary in present])
    elif not present:
        notice(f"No model is installed. `vlmchat pull` fetches {catalogue.STARTER}; `vlmchat ls --all` lists more.")
    else:
        rows = [["NAME", "SIZE", "STATE", "ENGINES"]]
        for summary in present:
            state = summary.state + ", default" * (summary.name == default)
            built = ", ".join(_engine(each, each in outdated) for each in summary.engines) or "-"
            rows.append([one_line(summary.name), human_size(summary.size_bytes), state, built])
        print_table(rows)
    if not as_json:
        for summary in present:
            if summary.problem:
                notice(f"`vlmchat show {shlex.quote(summary.name)}` says why it is unsupported.")
            elif summary.state != "ready":
                verb = "mends" if summary.state == "damaged" else "finishes"
                notice(f"`vlmchat pull {summary.name}` {verb} it.")
        if wasted := sum(each.size_bytes for each in outdated):
            notice(f"`vlmchat rm --stale` frees the {human_size(wasted)} that outdated engines take.")


def _running(model: store.Model) -> tuple[dict[str, Any], fit.Verdict]:
    """What the model's own files say, and how it would run here."""
    facts: dict[str, Any] = {"has_code": model.has_code}
    try:
        family = open_family(model.folder)
        facts |= {"family": family.title, "context_tokens": family.context_tokens}
        choice = default_choice(model=model.name)
        target = plan(choice.local(), model).target
        verdict = fit.assess(family, (target.backend, target.device), target.weights)
        high = fit.assess(family, (target.backend, target.device), target.weights, "high")
    except VlmchatError as error:
        state = "damaged" if isinstance(error, DamagedModelError) else "unsupported"
        return facts | {"state": state}, fit.Verdict(False, str(error))
    return facts | {"fit_at_high_detail": high.reason}, verdict


def _describe(name: str) -> tuple[Summary, dict[str, Any]]:
    model, entry = store.find(name), catalogue.find(name)
    facts: dict[str, Any] = dict.fromkeys(["family", "context_tokens", "has_code", "fit_at_high_detail"])
    with Reporter() as report:
        if entry and not model:
            summary = next((each for each in overview.on_disk(report) if each.name == entry.name), None)
            summary, verdict = summary or overview.of_entry(entry), fit.judge(entry, registry.runtimes())
        else:
            model = store.require(name)
            summary = overview.of_model(model, report)
            known, verdict = _running(model)
            summary = replace(summary, state=known.pop("state", summary.state))
            facts |= known
    how = {key: getattr(verdict, key) if verdict.backend else None for key in ("backend", "device", "weights")}
    return summary, facts | how | _fit(verdict) | {"default": summary.name == default_name()}


@click.command()
@click.argument("model", required=False, shell_complete=complete_models)
@_JSON
def show(model: str | None, as_json: bool) -> None:
    """Describe a model: its licence, its engines, and the memory that it needs here."""
    summary, facts = _describe(default_choice(model=model).model)
    if as_json:
        print_json(asdict(summary) | facts)
        return
    state = "not installed" if summary.state == "available" else summary.state
    lines = [
        ("Name", summary.name),
        ("Good at", summary.good_at),
        ("Score", summary.score and f"{summary.score} on RealWorldQA, by its maker's model card, unquantized"),
        ("Hub id", summary.hub_id),
        ("Licence", summary.licence),
        ("Gated", summary.gated and "Accept its terms on its hub page, and set HF_TOKEN."),
        ("State", state + ", the default" * facts["default"]),
        ("Size", human_size(summary.size_bytes)),
        ("Revision", summary.revision),
        ("Folder", summary.folder),
        ("Family", facts["family"]),
        ("Context", facts["context_tokens"] and f"{facts['context_tokens']:,} tokens"),
        ("Own code", facts["has_code"] and "It is fetched and run only with --trust-remote-code."),
        ("Runs with", facts["backend"] and f"{facts['backend']} on {facts['device']}"),
        ("Fits" if facts["fits"] else "Does not fit" if facts["backend"] else "Cannot run", facts["fit"]),
        ("--detail high", facts["fit_at_high_detail"] != facts["fit"] and facts["fit_at_high_detail"]),
        *(("Engine", f"{_engine(engine, _is_outdated(engine))} in {engine.folder}") for engine in summary.engines),
    ]
    for label, value in lines:
        if value:
            print(f"{label:15}{one_line(' '.join(value.splitlines()))}")
