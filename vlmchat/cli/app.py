"""`vlmchat [FILE...]`: the terminal app."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from vlmchat import settings
from vlmchat.cli.options import detail_option, is_given, named_choice_options
from vlmchat.errors import InputError
from vlmchat.pictures.paths import looks_like_picture
from vlmchat.request import Detail, ModelOptions

if TYPE_CHECKING:
    from vlmchat.tui.app import VlmchatApp


@click.command(epilog="\b\nExamples:\n  vlmchat\n  vlmchat receipt.jpg\n  vlmchat -c -m smolvlm-500m")
@click.argument("files", nargs=-1, metavar="[FILE...]", type=click.Path(readable=False))
@named_choice_options
@detail_option
@click.option("-s", "--system", metavar="TEXT", help="The system prompt.")
@click.option("-c", "--continue", "resume", is_flag=True, help="Go on with the last chat.")
@click.option("--chat", "chat_id", metavar="N", type=click.IntRange(1, 2**62), help="Go on with this stored chat.")
@click.option("--save/--no-save", default=None, help="Whether chats are stored (default: the setting).")
def app(
    files: tuple[str, ...],
    choice: ModelOptions,
    detail: Detail,
    system: str | None,
    resume: bool,
    chat_id: int | None,
    save: bool | None,
) -> None:
    """Open the chat app, with FILE... attached. F1 in the app lists its commands and keys."""
    one_answer = 'For one answer, run: vlmchat ask picture.jpg "question". There, the argument - reads stdin.'
    if not (sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        raise InputError("The app needs a terminal for its input and output.", one_answer)
    if files and " " in files[-1] and not (os.path.lexists(files[-1]) or looks_like_picture(files[-1])):
        raise InputError(f"{files[-1]!r} is no file. Questions are typed in the app.", one_answer)

    configured = settings.load()
    named = bool(configured.model) or is_given("model")
    system = configured.system if system is None else system
    configured = replace(configured, detail=detail, system=system)
    configured = configured if save is None else replace(configured, save_history=save)

    def make() -> "VlmchatApp":
        from vlmchat.tui.app import VlmchatApp

        return VlmchatApp(choice, configured, files, resume=chat_id or resume, model_named=named)

    from vlmchat.tui import launch

    sys.exit(launch.run(make))
