"""Flags that several commands share. Each group hands its command one settled value."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from vlmchat import settings, validation
from vlmchat.chat.defaults import default_choice, default_sampling, named_choice
from vlmchat.errors import InputError
from vlmchat.request import Detail, ModelOptions, Sampling, Weights

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def is_given(name: str) -> bool:
    """Whether the running command's parameter was typed, and is no default or setting."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def check_png_name(flag: str, out: Path, inputs: Iterable[str]) -> None:
    """Refuse to write a picture under another format's name, or over one of the files that it comes from."""
    if out.suffix.lower() != ".png":
        raise InputError(f"{flag} writes a PNG file, and {out} is not named like one.", "End its name with .png.")
    from vlmchat.pictures.names import look_alikes

    for file in inputs:
        with suppress(OSError):
            if any(map(out.samefile, look_alikes(file))):
                raise InputError(f"{flag} would overwrite {out}, which is being read.", "Give it another name.")


def complete_models(_context: click.Context, _flag: click.Parameter, begun: str) -> list[str]:
    from vlmchat.models import catalogue, store

    names = [model.name for model in store.installed()] + [entry.name for entry in catalogue.entries()]
    return [name for name in dict.fromkeys(names) if name.startswith(begun)]


def typed(*names: str, kind: Any, **options: Any) -> Decorator:
    """A flag whose value is checked against a type of `validation`, as settings are."""

    def check(context: click.Context, _flag: click.Parameter, value: str | None) -> Any:
        return None if value is None or context.resilient_parsing else validation.checked(kind, value, names[0])

    return click.option(*names, callback=check, **options)


def _schema(context: click.Context, _flag: click.Parameter, value: str | None) -> dict[str, Any] | None:
    if value is None or context.resilient_parsing:
        return None
    from vlmchat.chat import schema

    return schema.read(value)


def _group(name: str, kind: type, make: Callable[..., object], *flags: Decorator) -> Decorator:
    """Adds `flags` to a command, which receives `make` of those that are fields of `kind`, as `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(*args: Any, **values: Any) -> Any:
            given = {field.name: values.pop(field.name) for field in fields(kind) if field.name in values}
            return command(*args, **values, **{name: make(**given)})

        decorated: Command = run
        for flag in reversed(flags):
            decorated = flag(decorated)
        return decorated

    return decorate


_MODEL = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    shell_complete=complete_models,
    help="A name from `vlmchat ls --all`, a hub id (@revision or :Q4_K_M optional), a folder or a GGUF file.",
)
_BACKEND = (
    click.option(
        "--backend",
        metavar=f"[{'|'.join(settings.BACKENDS)}]",
        callback=lambda _context, _flag, value: value and value.lower(),
        shell_complete=lambda _context, _flag, begun: [name for name in settings.BACKENDS if name.startswith(begun)],
        help="The runtime. auto takes the fastest that works here.",
    ),
    typed("--device", kind=validation.Device, metavar="DEVICE", help="cpu, cuda, cuda:1 or mps."),
    click.option("--weights", type=click.Choice(get_args(Weights), False), help="Precision; full is unquantized."),
    click.option("--url", metavar="URL", help="Send the question and its pictures to this server."),
    click.option("--offline", is_flag=True, default=None, help="Never use the network."),
    click.option(
        "--force", is_flag=True, default=None, help="Go on although the model seems too big for this machine."
    ),
    click.option("--trust-remote-code", is_flag=True, default=None, help="Let a checkpoint's own Python run."),
    typed("--tp", "tensor_parallel", kind=validation.Count, metavar="N", help="GPUs to spread over (trtllm)."),
)

choice_options = _group("choice", ModelOptions, default_choice, _MODEL, *_BACKEND)
"""Gives `choice`."""

named_choice_options = _group("choice", ModelOptions, named_choice, _MODEL, *_BACKEND)
"""Gives `choice`, whose model is empty unless the user has named one."""

backend_options = _group("choice", ModelOptions, default_choice, *_BACKEND)
"""Gives `choice`, for a command that has an argument called `model` in place of `-m`."""

sampling_options = _group(
    "sampling",
    Sampling,
    default_sampling,
    typed(
        "--max-tokens",
        kind=validation.Count,
        metavar="N",
        help="The limit for reasoning and answer together. Without it, the answer alone gets 1024.",
    ),
    typed("--temperature", kind=validation.Temperature, metavar="T", help="0 is greedy."),
    typed("--top-k", kind=validation.TopK, metavar="K", help="Sample among the K likeliest tokens."),
    typed("--top-p", kind=validation.TopP, metavar="P", help="Sample within this much probability."),
    typed("--seed", kind=validation.Seed, metavar="N", help="Makes sampling repeatable."),
    typed(
        "--repetition-penalty",
        "--repeat-penalty",
        kind=validation.RepetitionPenalty,
        metavar="R",
        help="Above 1, tokens of the chat so far become less likely.",
    ),
    typed("--presence-penalty", kind=validation.Penalty, metavar="P", help="Against tokens that the answer has."),
    typed("--frequency-penalty", kind=validation.Penalty, metavar="P", help="The same, for each time it has them."),
    typed("--beams", kind=validation.Count, metavar="N", help="Beam search, where the back end has it."),
    click.option("--stop", metavar="TEXT", multiple=True, help="End the answer before this text. Repeatable."),
)
"""Gives `sampling`."""

detail_option = click.option(
    "--detail",
    type=click.Choice(get_args(Detail), False),
    callback=lambda _context, _flag, value: value or settings.load().detail,
    help="low is one tile, auto keeps to a budget, and high is the model's published preprocessing.",
)
"""Gives `detail`."""

from_option = click.option("--from", "start", metavar="TIME", help="Where a video's part begins, such as 90 or 1:30.")
to_option = click.option("--to", "end", metavar="TIME", help="Where it ends.")

schema_option = click.option(
    "--schema",
    metavar="SCHEMA",
    callback=_schema,
    help="Answer with JSON that follows this JSON Schema or line of fields, given inline or as a file.",
)
"""Gives `schema`, checked, or `None`."""
