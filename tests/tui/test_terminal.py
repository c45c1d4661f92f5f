"""The installed command in a real pseudo-terminal."""

import os
import re
import signal

import pytest

from tests.drawing import sign
from tests.scripted.fixtures import vlmchat
from tests.tui.terminal import Terminal
from vlmchat.chat.history import History
from vlmchat.tui import terminal as terminal_facts

KITTY = {b"\x1b[c": b"\x1b_Gi=1;OK\x1b\\\x1b[6;16;8t\x1b[?62;c"}
SIXEL = {b"\x1b[c": b"\x1b[6;16;8t\x1b[?62;4;22c"}


def test_the_starter_model_reads_dragged_pictures(starter_home, folder):
    sign("HARBOR").save(folder / "first sign.png")
    sign("GARDEN").save(folder / "second.png")
    (starter_home / "config.toml").write_text('temperature = 0\nmax_tokens = 12\nbackend = "cpu"\n')
    with Terminal("first sign.png", typed="Which word ") as terminal:
        terminal.wait_for("Which word")
        terminal.wait_for(r"\d+ tokens")
        terminal.send("is written here?\r")
        terminal.wait_for("(?i)harbor")
        terminal.wait_for("tokens/s")
        terminal.send("\x19")
        terminal.wait_for("Copied the answer")
        assert b"\x1b]52;c;" in terminal.output

        terminal.send("\x0e")
        terminal.wait_for("Ask about your pictures")
        terminal.paste(f"'{folder}/second.png' ")
        terminal.send("Which word is written here?\r")
        terminal.wait_for("(?i)garden")
        assert terminal.quit() == 0
        assert b"\x1b[?1049l" in terminal.output[-200:]
    assert [summary.pictures for summary in History().list()] == [1, 1]


@pytest.mark.parametrize(
    ("replies", "drawn"), [(KITTY, "\U0010eeee".encode()), (SIXEL, b"\x1bP")], ids=["kitty", "sixel"]
)
def test_previews_use_the_terminals_graphics(replies, drawn):
    with Terminal("one.png", replies=replies) as terminal:
        terminal.wait_for("120x80")
        terminal.wait_until(lambda: drawn in terminal.output)
        assert "▀" not in terminal.text and "type / for commands" in terminal.text
        terminal.send("\x10")
        terminal.wait_for("Attach a file")
        assert terminal.quit() == 0


def test_a_sixel_picture_chooses_its_colours_and_text_goes_on_in_its_last_row():
    drawn = re.compile(rb'\x1b\[(\d+);\d+H\x1bP[^"]*"1;1;\d+;(\d+)[^\x1b]*\x1b\\(?:\x1b\[(\d+);\d+H)+[^\x1b]*\x1b')
    with Terminal("one.png", replies=SIXEL) as terminal:
        terminal.wait_for("120x80")
        terminal.wait_until(lambda: drawn.search(terminal.output))
        top, pixels, then = map(int, drawn.search(terminal.output).groups())
        assert then == top + pixels // 16 - 1
        colours = re.findall(rb"(#\d+);2;\d+;\d+;\d+(#\d+)?", drawn.search(terminal.output)[0])
        assert colours and all(defined == chosen for defined, chosen in colours)
        assert terminal.quit() == 0


@pytest.mark.parametrize(("version", "graphics"), [("0.26.5", "blocks"), ("0.28.0", "kitty"), ("0.41.1", "kitty")])
def test_a_kitty_without_placeholders_gets_blocks(version, graphics):
    found = terminal_facts.Terminal.from_replies(f"\x1b_Gi=1;OK\x1b\\\x1bP>|kitty({version})\x1b\\hi\x1b[?62;c")
    assert (found.graphics, found.typed) == (graphics, "hi")


def test_no_color_in_a_terminal_that_answers_nothing():
    with Terminal("one.png", env=os.environ | {"NO_COLOR": "1"}, replies={}) as terminal:
        terminal.wait_for("120x80")
        terminal.send("\x1bOQ")
        terminal.wait_for("Apache")
        assert terminal.quit() == 0
    codes = {code for sequence in re.findall(rb"\x1b\[([\d;]*)m", terminal.output) for code in sequence.split(b";")}
    assert codes <= {b"", b"0", b"1", b"2", b"3", b"4", b"7", b"39", b"49"}


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM], ids=["terminal gone", "terminated"])
def test_ended_from_outside_it_keeps_the_words_so_far(scripted, number):
    scripted.set(answer="one two three four five six seven", hold=12)
    with Terminal() as terminal:
        terminal.wait_for("scripted")
        terminal.send("Count.\r")
        terminal.wait_for("one t")
        terminal.idle(0.2)
        if number == signal.SIGHUP:
            terminal.vanish()
        else:
            terminal.process.terminate()
            terminal.wait_until(lambda: b"\x1b[?1049l" in terminal.output)
        assert terminal.process.wait(30) == 128 + number
    question, answer = History().latest().saved
    assert (question.turn.text, answer.turn.text[:5], answer.ending) == ("Count.", "one t", "stopped")


def test_on_a_pipe_it_points_to_ask():
    result = vlmchat("one.png")
    assert result.returncode == 2 and "vlmchat ask" in result.stderr and not result.stdout
