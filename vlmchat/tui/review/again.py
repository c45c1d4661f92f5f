"""The dialogs that settle how a row is asked again."""

import asyncio
from dataclasses import replace

from textual.app import App

from vlmchat.chat.batch.reread import Original, Rereading
from vlmchat.chat.batch.review import Cell
from vlmchat.errors import InputError
from vlmchat.events import PictureCost
from vlmchat.models import store
from vlmchat.request import Picture
from vlmchat.tui import text
from vlmchat.tui.dialogs.questions import AskLine, Pick
from vlmchat.tui.pictures.viewer import Viewer

Settled = tuple[Rereading, tuple[Picture, ...]] | None


async def settle(app: App[None], usual: Rereading, original: Original, page: int, cell: Cell) -> Settled:
    """Call it from a worker. `None` if the user backs out."""
    ways = {
        "With more detail": "all that the model can take in",
        "About a region": f"of the picture, for {cell.name} alone" if cell.is_field else "of the picture",
        "With another model": f"than {text.model_name(usual.choice.model)}" if usual.choice.model else "",
        "In other words": "change the question",
    }
    options = [text.line(f"{way:<20}") + text.line(more, text.MUTED) for way, more in ways.items()]
    way = await app.push_screen_wait(Pick("Ask again", options))
    how, pictures = usual, original.pictures
    if way is None:
        return None
    if way == 0:
        how = replace(how, detail="high")
    elif way == 1:
        if not (chosen := await app.push_screen_wait(Viewer(pictures, pictures[page], (), _no_cost))):
            return None
        how, pictures = replace(how, detail="high", only=cell), await asyncio.to_thread(original.crop, *chosen)
    elif way == 2:
        if not (model := await _other_model(app, usual)):
            return None
        # What the user allowed for one model is not allowed for all.
        how = replace(how, choice=replace(how.choice, model=model, trust_remote_code=False, force=False))
    if way == 3 or not how.question:
        why = "Ask about this picture:" if how.question else "This machine does not know what the batch asked."
        if not (question := await app.push_screen_wait(AskLine("Question", why, how.question))):
            return None
        how = replace(how, question=question)
    return how, pictures


async def _no_cost(_: Picture) -> PictureCost | None:
    """The viewer then shows all the detail that there is."""
    return None


async def _other_model(app: App[None], usual: Rereading) -> str | None:
    if usual.choice.is_remote:
        return await app.push_screen_wait(AskLine("Model", "Its name on the server:", usual.choice.model))
    names = [model.name for model in await asyncio.to_thread(store.installed) if model.name != usual.choice.model]
    if not names:
        raise InputError("No other model is installed.", "`vlmchat ls --all` lists some, and `vlmchat pull` gets one.")
    index = await app.push_screen_wait(Pick("Model", [text.line(text.model_name(name)) for name in names]))
    return None if index is None else names[index]
