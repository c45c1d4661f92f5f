"""Starting a full-screen app quickly. Importing this module imports no Textual."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vlmchat.tui import hangup, terminal
from vlmchat.tui.pictures import graphics

if TYPE_CHECKING:
    from vlmchat.tui.base import BaseApp

SWITCH_INTERVAL_S = 0.001
"""Threads import and decode in the background. At Python's 5 ms, a key would wait for them at each of its steps."""
GC_THRESHOLDS = (3000, 5, 1000)
"""Drawing makes so many short-lived objects that by default a full collection would stall the keys every second."""
FRAMES_PER_S = 240
"""Only a ceiling. After a slow frame Textual rests for up to two periods, which at its own 60 keeps a key 33 ms."""


def _import_textual() -> None:
    """It takes one type alias from `textual.types`, which would import a tree, a select box and more unused widgets."""
    if (name := "textual.types") not in sys.modules:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["IgnoreReturnCallbackType"] = Callable[[], Any]
        import_module("textual.app")
        del sys.modules[name]


def run(make_app: Callable[[], "BaseApp"]) -> int:
    """`make_app` should do the importing, which then overlaps the wait for the terminal. Gives the exit code."""
    gc.disable()  # Imports make no garbage, and looking for some takes a tenth of the launch.
    os.environ.setdefault("TEXTUAL_FPS", str(FRAMES_PER_S))
    with terminal.asking() as replies:
        _import_textual()
        app = make_app()
        graphics.terminal = replies()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    loop = asyncio.new_event_loop()
    if sys.platform != "win32":
        hangup.watch(loop, lambda code: app.exit(return_code=code))
    app.run(loop=loop)
    if app.crash:
        raise app.crash
    return app.return_code or 0
