"""`vlmchat review`: its logic, and its screen from the keyboard."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.batch.desk import draw
from tests.tiny import tiny_folder
from tests.tui.driving import User
from vlmchat.chat.batch import reread
from vlmchat.chat.batch.review import TEXT, Cell, Review
from vlmchat.cli.main import main
from vlmchat.errors import InputError
from vlmchat.models import store
from vlmchat.request import ModelOptions
from vlmchat.tui.review.app import ReviewApp

WIDTH = Cell("width")


def files(review):
    return [entry.row["file"] for entry in review.entries]


def test_failed_and_marked_rows_come_first_then_the_least_sure_and_last_the_reviewed(desk):
    desk.schema = {"type": "object", "properties": {"width": {"type": "integer", "minimum": 5}}}
    for name, width in {"d": 5, "e": 6, "f": 50}.items():
        draw(f"in/{name}.png", width)
    desk.model.endings = {6: "error"}
    desk.run()
    desk.type(5, reviewed="yes")
    assert files(Review(desk.out)) == [f"in/{name}.png" for name in "edcbaf"]


def test_corrections_are_saved_in_their_fields_type_and_batch_keeps_them(desk):
    desk.run()
    review = Review(desk.out)
    with pytest.raises(InputError, match="width takes a number"):
        review.correct(review.entries[0], {WIDTH: "12,5"})
    review.correct(review.entries[0], {WIDTH: "99"})
    review.accept(review.entries[0])
    review.correct(review.entries[1], {WIDTH: ""})
    review.save()
    assert desk.open()[2]["width"] == ("99" if desk.out.suffix == ".csv" else 99) and not desk.open()[1]["width"]
    assert review.undo() is review.entries[1]
    review.save()
    desk.run(redo_paths=("in",))
    assert desk.model.asked == [11, 12]
    assert desk.columns("width", "reviewed") == [("11", ""), ("12", ""), ("99", "yes")]


def test_what_another_program_saves_meanwhile_is_kept_with_the_reviews_own_changes(desk):
    desk.run()
    review, opened = Review(desk.out), desk.open()
    review.correct(review.entries[0], {WIDTH: "93"})
    review.save()
    opened[0] |= {"width": "81", "note": "Zoë"}
    desk.save(opened[::-1], excel=True)
    review.correct(review.entries[2], {WIDTH: "91"})
    review.save()
    assert desk.columns("width", "note", "earlier") == [("93", "", ""), ("12", "", ""), ("91", "Zoë", "width: 81")]


def test_results_from_another_machine_tell_their_own_fields(desk, home):
    desk.run()
    shutil.rmtree(home / "batches")
    review = Review(desk.out)
    assert review.cells == [WIDTH] and review.schema["properties"] == {"width": {"type": ["number", "null"]}}


def test_an_answer_without_a_schema_is_one_cell(desk):
    desk.schema = None
    desk.run()
    review = Review(desk.out)
    review.correct(review.entries[0], {TEXT: "=Two\nlines"})
    review.save()
    assert review.cells == [TEXT] and Review(desk.out).entries[0].row["text"] == "=Two\nlines"


def test_a_rows_picture_is_found_from_another_folder_and_never_mistaken(desk):
    desk.run()
    draw("other/in/c.png", 40)
    os.chdir("other")
    review = Review(desk.out)
    assert reread.original(review, review.entries[0].row).pictures[0].width == 13
    draw("../in/c.png", 13, "tagged")
    assert reread.original(review, review.entries[0].row).pictures[0].width == 13
    draw("../in/c.png", 41)
    with pytest.raises(InputError, match="another picture"):
        reread.original(review, review.entries[0].row)


def test_what_cannot_be_reviewed_is_refused(desk):
    def refusal():
        result = CliRunner().invoke(main, ["review", desk.out.name])
        assert result.exit_code == 2
        return result.stderr

    assert "no such file" in refusal()
    desk.out.touch()
    assert "no rows" in refusal()
    desk.run()
    assert "needs a terminal" in refusal()
    desk.out.write_bytes(desk.out.read_bytes().replace(b"v1-", b"v2-"))
    assert "version 2" in refusal()


class Reviewer(User):
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app


@asynccontextmanager
async def reviewing(desk, **options):
    await asyncio.to_thread(desk.run)
    review = Review(desk.out)
    usual = reread.Rereading(ModelOptions("smolvlm-256m", **options), review.asked.question, "auto")
    async with ReviewApp(review, desk.model, usual, "dark").run_test(size=(80, 24)) as pilot:
        yield Reviewer(pilot)
    review.save()


@pytest.mark.parametrize("desk", ["out.csv"], indirect=True)
async def test_correcting_accepting_and_leaving_in_mid_word(desk):
    Path("in/c.png").rename("in/[b]c.png")
    async with reviewing(desk) as user:
        await user.sees("in/[b]c.png", "width 13 87%", "0 of 3 reviewed")
        await user.type("\nqa\n")
        await user.sees("width takes a number")
        await user.press("escape")
        await user.type("\n31\n")
        await user.sees("was 13")
        await user.press("a")
        await user.until(lambda: desk.columns("width", "reviewed")[0] == ("31", "yes"))
        await user.sees("1 of 3 reviewed", "width 12 88%")
        await user.type("\n21")
    assert desk.columns("width") == [("31",), ("11",), ("21",)]


@pytest.mark.parametrize("desk", ["out.jsonl"], indirect=True)
async def test_a_second_reading_of_a_region_is_offered_and_stored_only_when_taken(desk):
    draw("in/d.png", 40)
    async with reviewing(desk) as user:
        await user.press("r")
        await user.sees("About a region")
        await user.press("down", "enter")
        await user.sees("40x8")
        await user.press("right", "enter")
        await user.sees("width 40 60%", "→ 20 80%")
        assert desk.open()[3]["width"] == 40
        await user.press("t")
        await user.until(lambda: desk.open()[3]["width"] == 20)
        desk.model.endings = {40: "error"}
        await user.press("r")
        await user.sees("With more detail")
        await user.press("enter")
        await user.sees("Asked again: The model failed.")


async def test_another_model_reads_a_row_without_the_consent_given_to_the_first(desk, monkeypatch):
    asked, answer = [], desk.model.answer
    async with reviewing(desk, trust_remote_code=True) as user:
        monkeypatch.setattr(desk.model, "answer", lambda choice, *more: asked.append(choice) or answer(choice, *more))
        await user.press("r", "down", "down", "enter")
        await user.sees("No other model is installed.")
        store.remember(other := store.find(str(tiny_folder("smolvlm"))))
        await user.press("r", "down", "down", "enter")
        await user.sees(Path(other.name).name)
        await user.press("enter")
        await user.sees("→ the same")
    assert [(choice.model, choice.trust_remote_code) for choice in asked] == [(other.name, False)]
