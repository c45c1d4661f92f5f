"""The `vlmchat` command. A command's module is imported only when it runs, and every failure ends here."""

import gc
import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import click

from vlmchat import NO_WINDOWS, __version__
from vlmchat.text import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

SECTIONS = {
    "Asking": {
        "app": ("app", "Open the chat app (the default command)."),
        "ask": ("ask", "Answer one question about pictures."),
        "batch": ("batch", "Ask about each file in folders, resumably."),
        "review": ("review", "Check a batch's rows beside their pictures."),
        "transcribe": ("transcribe", "Write PDFs, scans or photos out as Markdown."),
        "inspect": ("inspect", "Show a picture as the model receives it."),
        "history": ("history", "List, search, export and remove stored chats."),
        "serve": ("serve", "Answer over HTTP, in OpenAI's format."),
    },
    "Models": {
        "ls": ("listing", "List models."),
        "pull": ("models", "Download a model."),
        "build": ("models", "Build a model's engine for this machine."),
        "show": ("listing", "Describe a model and its engines."),
        "rm": ("models", "Remove a model or an engine."),
        "bundle": ("bundle", "Carry a model to a machine with no network."),
    },
    "This machine": {
        "ps": ("workers", "List the workers that keep models loaded."),
        "stop": ("workers", "Stop workers and free their memory."),
        "doctor": ("doctor", "Check what works here, and why not the rest."),
        "bench": ("bench", "Measure how fast a model runs here."),
        "setup": ("setup", "Install TensorRT-LLM."),
        "demo": ("demo", "Give a guided tour that needs no network."),
    },
}
"""Each command's name, its module in this package, and its line in the help."""
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
_OWN_FLAGS = ("-h", "--help", "-V", "--version")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        gc.disable()  # Imports make no garbage.
        try:
            command: click.Command = getattr(import_module(f"vlmchat.cli.{COMMANDS[cmd_name][0]}"), cmd_name)
        finally:
            gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), line) for name, (_, line) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        if incomplete.startswith("-"):
            return click.Command.shell_complete(self, ctx, incomplete)
        found = [CompletionItem(name, help=line) for name, (_, line) in COMMANDS.items() if name.startswith(incomplete)]
        return found or [CompletionItem(incomplete, type="file")]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Whatever does not begin with a command is for the app."""
        first = args[0] if args else "--"
        if first == "help":
            args = [*args[1:], "--help"]
        elif first not in (*COMMANDS, *_OWN_FLAGS) and (args or not ctx.resilient_parsing):
            if first.isalpha() and not os.path.lexists(first) and not ctx.resilient_parsing:
                import difflib

                near = difflib.get_close_matches(first, COMMANDS, 1)
                ctx.fail(
                    f"There is no command or file called {first!r}." + "".join(f" Did you mean {n}?" for n in near)
                )
            args = ["app", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Ends quietly when the reader of stdout has had enough, where click would exit with 1."""
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            _abandon_stdout()
            return None
        return result

    def main(self, *args: Any, **extra: Any) -> NoReturn:
        if sys.platform == "win32":
            sys.exit(NO_WINDOWS)
        _prepare_streams()
        try:
            code = super().main(*args, **{**extra, "standalone_mode": False})
        except click.ClickException as error:
            error.show(text := io.StringIO())
            click.echo(printable(text.getvalue()), nl=False, err=True)
            code = error.exit_code
        except (click.Abort, KeyboardInterrupt):
            code = 130
        except Exception as error:
            code = _explain(error)
        sys.exit(code if isinstance(code, int) else 0)


def _prepare_streams() -> None:
    """A closed stream or a narrow encoding must not be what makes a command fail."""
    for name in ("stdin", "stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: PTH123, SIM115 - kept open
        elif name == "stdout" and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")


def _abandon_stdout() -> None:
    """Python flushes it once more as it exits, and would complain."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(error: Exception) -> int:
    from vlmchat.chat.failures import explained

    try:
        sys.stdout.flush()
    except OSError:
        _abandon_stdout()
    failure = explained(error)
    with suppress(OSError):
        click.echo(click.style("Error: ", fg="red", bold=True) + printable(str(failure)), err=True, color=_colour())
    return failure.exit_code


def _colour() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


@click.group(
    "vlmchat",
    cls=_Commands,
    subcommand_metavar="[FILE... | COMMAND ...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="`vlmchat COMMAND --help` gives a command's flags. For tab completion, add this to ~/.bashrc (or use"
    ' zsh_source in ~/.zshrc, after compinit):\n\n\b\n  eval "$(_VLMCHAT_COMPLETE=bash_source vlmchat)"',
)
@click.version_option(__version__, "-V", "--version", message="vlmchat %(version)s")
def main() -> None:
    """Talk about pictures with a vision-language model that runs on this machine.

    \b
      vlmchat photo.jpg                          chat about it in the app
      vlmchat ask photo.jpg "What is this?"      answer once
    """
