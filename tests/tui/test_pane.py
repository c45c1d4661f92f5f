"""The picture beside the conversation, and the ways to begin and to compare."""

import os
import sys
from dataclasses import replace
from itertools import chain, product

import pytest
from PIL import Image

from tests.drawing import as_picture, sign
from tests.scripted.fixtures import wait_until
from tests.tiny import write_tiny
from tests.tui.driving import running
from vlmchat.chat.history import Chat, History, SavedTurn
from vlmchat.errors import InputError
from vlmchat.events import Seen
from vlmchat.models import store
from vlmchat.pictures import load
from vlmchat.request import Turn
from vlmchat.tui.pictures import blocks, original
from vlmchat.tui.pictures.preview import Preview


def large(user):
    return next((each.picture for each in user.chat_screen.pane.query_children(Preview)), None)


async def test_a_long_document_is_paged_through_and_its_cited_pages_are_a_key_away(scripted):
    first, *others = pages = [sign(str(number), (60, 40)) for number in range(1, 41)]
    first.save("scan.tif", save_all=True, append_images=others)

    async def at_page(number):
        await user.until(lambda: large(user) and large(user).sha256 == as_picture(pages[number - 1]).sha256)

    async with running("scan.tif", size=(120, 36)) as user:
        await at_page(1)
        await user.press("f7")
        await at_page(40)
        await user.type("/page 41\n/page 20\n")
        await user.sees("This chat has no page 41", "20 of 40", "page 21")
        await at_page(20)
        (cover,) = user.chat_screen.composer.tray.pictures
        cited = tuple(load.load_page(cover.origin, number).pictures[0] for number in (7, 33))
        user.chat_screen.conversation._last.seen = Seen((), (), cited)
        user.app.session.changed.publish(None)
        await at_page(7)
        await user.press("f9")
        await at_page(33)

        await user.pilot.resize_terminal(80, 24)
        await user.until(lambda: not user.chat_screen.pane.display)
        await user.press("f8")
        await user.sees("scan.tif, page 34", "z zoom")
        await user.press("z")
        await user.sees("region 38x20 at 11,10", "zoom out")


async def test_an_empty_chat_offers_files_and_an_attachment_questions(scripted):
    async with running() as user:
        await user.sees("Try a sample", "Recent files here", "my [two].png", "f4 Settings", "^q Quit")
        await user.settled()
        await user.press("tab", "right", "enter")
        await user.until(lambda: user.attached == ["chart.png"])
        await user.press("f6")
        suggested = user.prompt.text
        await user.press("f6")
        assert suggested and user.prompt.text not in ("", suggested)
        await user.type(" Mine")
        await user.press("f6")
        assert user.prompt.text.endswith(" Mine")


async def test_another_models_answer_is_kept_only_when_chosen(scripted, tmp_path):
    other = store.find(str(write_tiny("smolvlm", tmp_path / "rival")))
    store.remember(other)
    async with running("one.png", size=(120, 30)) as user:
        scripted.set(answer="Left.")
        await user.ask("What?")
        await user.sees("You · about one.png")
        scripted.set(answer="Right.")
        for key, kept in [("escape", "Left."), ("enter", "Right.")]:
            await user.press("ctrl+l")
            await user.sees("Left.", "rival", "Right.", "keep the right one")
            await user.press(key)
            await user.until(lambda kept=kept: user.app.screen is user.chat_screen and user.turns == ["What?", kept])
            await user.saved()
            assert [summary.turns for summary in History().list()] == [2] and History().latest().turns[1].text == kept
    job = scripted.seen()[-1]
    assert (job["model"], job["turns"], len(job["pictures"])) == (other.name, [["user", "What?"]], 1)


def test_the_desktop_gets_the_original_but_no_file_named_like_a_program(folder, monkeypatch):
    for name in ("xdg-open", "open"):
        (folder / name).write_text(f'#!/bin/sh\necho "$1" >> {folder}/opened\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    (picture,), opened = load.load("one.png").pictures, folder / "opened"
    if sys.platform == "linux":
        monkeypatch.setenv("DISPLAY", "")
        with pytest.raises(InputError, match="no desktop"):
            original.show(picture)
    monkeypatch.setenv("DISPLAY", ":9")
    (folder / "run.desktop").write_bytes((folder / "one.png").read_bytes())
    opened.touch()
    for count, name in enumerate(("one.png", "run.desktop"), 1):
        monkeypatch.setitem(original.paths, picture.sha256, folder / name)
        original.show(picture)
        wait_until(lambda count=count: opened.read_text().count("\n") == count)
    own, copy = opened.read_text().splitlines()
    assert own == str(folder / "one.png") and copy.endswith(".png") and load.load(copy).pictures[0].rgb == picture.rgb


def test_blocks_draw_every_arrangement_of_two_colours_exactly():
    colours = (200, 30, 0), (0, 90, 255)
    for quarters in product(colours, repeat=4):
        ((cell,),) = blocks.lines(Image.frombytes("RGB", (2, 2), bytes(chain(*quarters))))
        inked = blocks.SHAPES.get(cell.text, (0, 0, 0, 0))
        assert tuple((cell.style.color if each else cell.style.bgcolor).triplet for each in inked) == quarters


async def test_a_reopened_chat_shows_its_latest_picture():
    turns = [Turn.of("user", word, (replace(as_picture(sign(word, (60, 40))), name=word),)) for word in ("OLD", "NEW")]
    History().save(Chat([SavedTurn(each) for turn in turns for each in (turn, Turn.of("assistant", "Yes."))]))
    async with running(size=(120, 30), resume=True) as user:
        await user.sees("NEW · 2 of 2")
