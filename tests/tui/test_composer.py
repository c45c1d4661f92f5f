"""Typing and attaching. No model is installed, so nothing here needs a worker."""

import pytest
from PIL import Image

from tests.documents.drawn import film, slide
from tests.drawing import sign
from tests.scripted.fixtures import ROOT
from tests.tui.driving import running
from vlmchat.pictures import limits
from vlmchat.pictures.load import load
from vlmchat.tui.chat import sources
from vlmchat.tui.commands import COMMANDS


async def test_dragged_paths_attach_and_other_pastes_are_text(folder):
    async with running() as user:
        await user.attach(f"'{folder}/one.png' " + str(folder / "my [two].png").replace(" ", "\\ "))
        await user.sees("one.png", "my [two].png")
        assert user.prompt.text == ""
        await user.paste("two\r\nlines \x1b[2J")
        assert user.prompt.text == "two\nlines ␛[2J"

        await user.press("shift+tab", "delete")
        await user.until(lambda: user.attached == ["one.png"])
        await user.settled()
        await user.pilot.click(".remove")
        await user.until(lambda: user.attached == [])
        assert user.app.focused is user.prompt


async def test_a_message_with_a_bad_picture_is_not_sent(folder):
    (folder / "page.png").write_text("<html>")
    async with running(size=(100, 40)) as user:
        for typed, complaint in [
            ("What is /nowhere/[/cat.png here?", "there is no such file"),
            ("Read page.png please", "Cannot attach page.png"),
            ("/imgae one.png", "There is no command /imgae."),
        ]:
            await user.type(typed + "\n")
            await user.sees(complaint)
            await user.until(lambda typed=typed: user.prompt.text == typed)
            await user.press("ctrl+c")
        await user.type("/image gone.png\nWhat is it?\n")
        await user.until(lambda: user.prompt.text == "What is it?")
        assert not user.chat_screen.conversation.answering and not user.app.session.jobs.latest


async def test_a_notice_names_the_command_in_place_of_a_flag(folder):
    async with running() as user:
        user.app.session.said.publish("Choose them with --pages, or use --no-think.")
        await user.sees("Choose them with /image PATH --pages, or use /set think off.")


async def test_commands_and_paths_complete_and_up_recalls(folder):
    (folder / "trip").mkdir()
    sign("SEA", (60, 40)).save(folder / "trip" / "sea.jpg")
    (folder / "trip" / "sums.txt").touch()
    async with running() as user:
        await user.type("/im")
        await user.sees("/image [PATH]")
        await user.press("tab", "t", "r", "tab", "s")
        await user.sees("sea.jpg")
        assert "sums.txt" not in user.screen
        await user.press("tab", "enter")
        await user.until(lambda: user.attached == ["sea.jpg"])

        await user.type("first\\\nsecond")
        await user.press("ctrl+j", "x")
        assert user.prompt.text == "first\nsecond\nx"
        await user.press("up", "up", "up")
        assert user.prompt.text == "/image trip/sea.jpg"
        await user.press("down")
        assert user.prompt.text == "first\nsecond\nx"


async def test_the_end_of_a_long_draft_stays_in_view():
    async with running() as user:
        await user.paste("word " * 200)
        for character in "αβγδεζηθικλμνξοπρστυφχψω" * 4:
            user.prompt.insert(character)
        await user.paste("\n" * 3 + "last")
        await user.sees("last")


async def test_the_picker_previews_and_attaches(folder):
    async with running() as user:
        await user.press("ctrl+o")
        await user.sees("my [two].png", "90x90")
        await user.type("zz")
        await user.sees("No picture or folder has such a name")
        await user.press("ctrl+u")
        await user.type("one")
        await user.sees("120x80", "▀")
        await user.press("enter")
        await user.until(lambda: user.attached == ["one.png"])


async def test_a_folder_of_photos_is_gone_through_in_order_or_attached_by_pattern(folder):
    (trip := folder / "my [trip]").mkdir()
    for number in (1, 2, 10):
        sign(str(number), (60, 40)).save(trip / f"IMG_{number}.jpg")
    (trip / "IMG_1.xmp").touch()
    async with running() as user:
        ways = (user.paste, f"'{trip}' "), (user.press, "ctrl+o"), (user.type, f"/image {trip}\n")
        for count, (way, given) in enumerate(ways):
            await way(given)
            await user.sees("Attach a picture", "IMG_10.jpg")
            await user.press("enter")
            await user.until(lambda count=count: len(user.attached) > count)
        assert user.attached == ["IMG_1.jpg", "IMG_2.jpg", "IMG_10.jpg"]

        await user.type("/remove\n/remove 1\n/image my [trip]/IMG_1*\n")
        await user.until(lambda: user.attached == ["IMG_2.jpg", "IMG_1.jpg", "IMG_10.jpg"])
        await user.type(f"{trip}\n")
        await user.sees("Attach a picture")
        assert not user.chat_screen.conversation.answering


async def test_the_clipboard_and_the_newest_screenshot_attach(folder, monkeypatch):
    tool = folder / "bin" / "wl-paste"
    tool.parent.mkdir()
    tool.write_text(f'#!/bin/sh\n[ "$1" = --list-types ] && echo image/png || cat "{folder}/one.png"\n')
    tool.chmod(0o755)
    (folder / "Pictures").mkdir()
    sign("SHOT", (64, 48)).save(folder / "Pictures" / "Screenshot 1.png")
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setenv("PATH", str(tool.parent), prepend=":")
    monkeypatch.setenv("WAYLAND_DISPLAY", "wayland-0")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("XDG_SCREENSHOTS_DIR", str(folder / "Pictures"))
    async with running() as user:
        await user.press("ctrl+v")
        await user.type("/screenshot\n")
        await user.until(lambda: user.attached == ["clipboard", "Screenshot 1.png"])
        await user.sees("Attached Screenshot 1.png, taken")


@pytest.mark.parametrize("with_mouse", [False, True])
async def test_a_region_takes_the_place_of_its_picture(folder, with_mouse):
    image = Image.new("RGB", (800, 420), "white")
    image.paste("red", (400, 0, 800, 420))
    image.save(folder / "halves.png")
    async with running("halves.png") as user:
        await user.until(lambda: user.attached)
        await user.press("ctrl+g")
        await user.sees("800x420", "choose a region")
        await user.settled()
        if with_mouse:
            await user.pilot.mouse_down(offset=(79, 22))
            await user.pilot.hover(offset=(40, 2))
            await user.pilot.mouse_up(offset=(40, 2))
        else:
            await user.press(*["right"] * 7, "shift+up")
        await user.press("enter")
        await user.until(lambda: user.attached == ["region of halves.png"])
        (part,) = user.chat_screen.composer.tray.pictures
        assert part.region == ((400, 0, 400, 420) if with_mouse else (400, 105, 400, 189))
        assert part.rgb == b"\xff\0\0" * part.width * part.height


def test_a_region_of_a_reduced_picture_comes_from_its_file_unless_that_has_changed(folder, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_PIXELS", 200 * 200)
    sign("BIG", (400, 400)).save(folder / "big.png")
    (reduced,), _ = sources.from_file(folder / "big.png")
    assert reduced.width == 200
    (part,), notices = sources.from_region(reduced, (50, 50, 50, 50))
    assert part.sha256 == load(folder / "big.png", crop=(100, 100, 100, 100)).pictures[0].sha256 and not notices

    sign("NEW", (400, 400)).save(folder / "big.png")
    (part,), notices = sources.from_region(reduced, (50, 50, 50, 50))
    assert part.width == 50 and "reduced copy" in notices[0]


async def test_help_and_palette_list_what_can_be_done():
    async with running(size=(100, 40)) as user:
        await user.type("/help\n")
        await user.sees(*(command.usage for command in COMMANDS))
        await user.press("escape")
        titles = [command.title for command in user.app.get_system_commands(user.chat_screen)]
        assert "Attach a file" in titles and "Retry" not in titles
        await user.press("ctrl+p")
        await user.type("Settings")
        await user.sees("Lasting defaults")
        await user.until(lambda: "Attach a file" not in user.screen)
        await user.press("enter")
        await user.sees("Temperature")


def test_the_manual_lists_each_command_as_the_help_does():
    manual = (ROOT / "docs" / "app.md").read_text(encoding="utf-8")
    assert [each.name for each in COMMANDS if f"| `{each.usage}` | {each.key} | {each.help} |" not in manual] == []


async def test_a_double_enter_closes_only_one_screen():
    async with running() as user:
        await user.press("f2")
        await user.sees("recommended")
        await user.press("a")
        await user.sees("Add a model")
        await user.type("\n\n")
        await user.sees("recommended")
        assert len(user.app.screen_stack) == 2


async def test_many_attachments_are_counted_show_their_last_and_go_at_once(folder):
    for number in range(8):
        sign(str(number), (60, 40)).save(folder / f"photo{number}.png")
    async with running() as user:
        await user.type("/image photo*.png\n")
        await user.sees("8 pictures", "photo7.png")
        await user.type("/remove all\n")
        await user.until(lambda: not user.attached and "8 pictures" not in user.screen)


async def test_pages_after_a_path_in_a_message_choose_pages_and_are_not_sent_as_words(folder):
    first, *others = (sign(str(number), (60, 40)) for number in range(6))
    first.save(folder / "scan.tif", save_all=True, append_images=others)
    async with running() as user:
        await user.type("scan.tif --pages 6\n")
        await user.until(lambda: user.attached == ["scan.tif, page 6"])
        assert user.prompt.text == ""
    assert sources.without_flags("Total on --pages=2,5 please?") == ("Total on please?", {"pages": "2,5"})
    assert sources.without_flags("Is --from right?") == ("Is --from right?", {})


async def test_a_part_of_a_video_is_asked_about(scripted, folder):
    film(folder / "clip.mp4", [(second, slide(f"Step {second}")) for second in range(4)], rate=1)
    async with running() as user:
        await user.type("clip.mp4 --from 2 What happens?\n")
        await user.sees("You asked about 2 pictures")


async def test_a_mistyped_path_or_an_archive_is_not_sent_as_words(scripted, folder):
    (folder / "scans.zip").write_bytes(b"PK\x03\x04" + bytes(99))
    async with running() as user:
        for typed, told in [("Total in scnas/bill.png?", "Cannot attach scnas/bill.png"), ("Read scans.zip", "Unpack")]:
            user.prompt.put("")
            await user.type(typed + "\n")
            await user.sees(told)
            await user.until(lambda typed=typed: user.prompt.text == typed)
        user.prompt.put("")
        await user.ask("Before: one.png After: 'my [two].png' What has changed?")
        parts = user.chat_screen.conversation.chat.turns[0].parts
        assert [getattr(part, "name", part) for part in parts] == [
            *("Before:", "one.png", "After:", "my [two].png", "What has changed?")
        ]
    assert len(scripted.seen()) == 1


async def test_an_edit_keeps_each_picture_in_its_place(scripted, folder):
    def parts():
        return [getattr(part, "name", part) for part in user.chat_screen.conversation.chat.turns[0].parts]

    async with running() as user:
        await user.ask("Before: one.png After: 'my [two].png' Which?")
        await user.press("ctrl+up")
        assert user.prompt.text == "Before: [one.png] After: [my [two].png] Which?"
        await user.type(" Why?\n")
        await user.until(lambda: "Why?" in user.turns[0])
        assert parts() == ["Before:", "one.png", "After:", "my [two].png", "Which? Why?"]
