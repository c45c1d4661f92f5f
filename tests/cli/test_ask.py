"""`vlmchat ask`, as a user runs it."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.drawing import as_picture, sign
from tests.scripted.fixtures import start_vlmchat, vlmchat
from tests.tiny import tiny_folder
from vlmchat.chat.history import History

SCHEMA = '{"type": "object", "properties": {"animal": {"enum": ["cat", "dog"]}}, "required": ["animal"]}'


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMCHAT_KEEP_ALIVE", "60")
    for word in ("cat", "dog"):
        sign(word.upper(), (64, 48)).save(f"{word}.png")


def seen(name):
    picture = as_picture(Image.open(name))
    return [picture.width, picture.height, picture.sha256]


def test_the_first_question_fetches_builds_and_answers(scripted_unbuilt, hub):
    hub.publish("acme/tiny", scripted_unbuilt.folder)
    result = vlmchat("ask", "-m", "acme/tiny", "cat.png", "dog.png", "Which is 猫?")
    assert (result.returncode, result.stdout) == (0, "You asked about 2 pictures: Which is 猫?\n")
    assert all(word in result.stderr for word in ("Download", "Building", "Loading acme/tiny (scripted, cpu, 8bit)"))
    assert scripted_unbuilt.seen()[0]["pictures"] == [seen("cat.png"), seen("dog.png")]

    hub.requests.clear()
    again = vlmchat("ask", "cat.png", "Again?", env={"VLMCHAT_MODEL": ""})
    assert (again.stdout, again.stderr, hub.requests) == ("You asked about 1 picture: Again?\n", "", [])
    assert len(scripted_unbuilt.seen("load")) == 1


def test_flags_reach_the_model_and_beat_the_config_file(scripted, home):
    (home / "config.toml").write_text('system = "Configured."\ntemperature = 0.9\ntop_k = 7\ndetail = "high"\n')
    scripted.set(answer="xyz" * 9)
    flags = "--temperature 0 --top-p 0.5 --seed 3 --max-tokens 9 --stop A --stop B --detail low --crop 4,8,20,10"
    result = vlmchat("ask", "-q", "cat.png", "dog.png", *flags.split(), "--json", "--stats")
    (job,) = scripted.seen()
    assert (job["system"], job["detail"], job["turns"]) == ("Configured.", "low", [["user", "cat.png"]])
    expected = {"max_tokens": 9, "temperature": 0, "top_k": 7, "top_p": 0.5, "seed": 3, "beams": 1, "stop": ["A", "B"]}
    assert job["sampling"].items() >= expected.items()
    cropped = as_picture(Image.open("dog.png").crop((4, 8, 24, 18)))
    answer = json.loads(result.stdout)
    assert answer.pop("text") == "xyzxyzxyz"
    assert answer.pop("timings").keys() == {"load_s", "first_token_s", "tokens_per_s"}
    assert answer == {
        "notices": ["The answer was cut off after 9 tokens. Raise --max-tokens for more."],
        "finish_reason": "length",
        "model": str(scripted.folder),
        "backend": "scripted",
        "images": [{"name": "dog.png", "width": 20, "height": 10, "sha256": cropped.sha256, "tiles": 1, "tokens": 16}],
        "usage": {"prompt_tokens": answer["usage"]["prompt_tokens"], "cached_tokens": 0, "completion_tokens": 9},
    }
    assert answer["usage"]["prompt_tokens"] > 16
    assert result.returncode == 0 and "cut off after 9 tokens" in result.stderr and "tokens/s" in result.stderr


def test_stdin_is_read_only_for_a_dash(scripted):
    assert vlmchat("ask", "-", "What?", stdin=Path("cat.png").read_bytes()).returncode == 0
    assert vlmchat("ask", "dog.png", "-", "Compare:", stdin="één\r\ntwee\r\n".encode("utf-16")).returncode == 0
    with start_vlmchat("ask", "Is cat.png nice?", stdin=subprocess.PIPE) as unread:
        assert unread.wait() == 0 and re.match("No picture is attached.*To attach .*cat.png", unread.stderr.read())
    dropped = vlmchat("ask", "cat.png", "Summarise.", "--json", stdin=b"Some text.")
    assert "add the argument -" in dropped.stderr and json.loads(dropped.stdout)["notices"] == [dropped.stderr.strip()]
    piped, joined, alone, _ = scripted.seen()
    assert piped["pictures"] == [seen("cat.png")]
    assert (joined["turns"], alone["turns"]) == ([["user", "Compare:\n\néén\ntwee"]], [["user", "Is cat.png nice?"]])


def test_pages_screenshot_and_clipboard_are_attached(scripted, tmp_path):
    cat, dog = Image.open("cat.png"), Image.open("dog.png")
    cat.save("two.tiff", save_all=True, append_images=[dog])
    vlmchat("ask", "two.tiff", "--pages", "2", "?")
    (tmp_path / "Screenshots").mkdir()
    cat.save("Screenshots/Screenshot 1.png")
    paste = tmp_path / "wl-paste"
    paste.write_text(f'#!/bin/sh\ncase "$*" in *list-types*|-l) echo image/png;; *) cat "{tmp_path}/dog.png";; esac\n')
    paste.chmod(0o755)
    desktop = {"XDG_SCREENSHOTS_DIR": "Screenshots", "WAYLAND_DISPLAY": "w", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = vlmchat("ask", "--screenshot", "--clipboard", "?", env=desktop | {"HOME": str(tmp_path)})
    assert "Screenshot 1.png, taken" in result.stderr
    assert [job["pictures"] for job in scripted.seen()] == [[seen("dog.png")], [seen("cat.png"), seen("dog.png")]]


@pytest.mark.parametrize(
    ("arguments", "stdin", "told"),
    [
        ([], b"", "no question"),
        (["cat.png"], b"", "cat.png is a file"),
        (["What?", "gone/photo.jpg"], b"", "looks like a file"),
        (["what", "is", "this"], b"", "in quotes"),
        (["gone\x1b[2J.png", "What?"], b"", "gone␛[2J.png"),
        (["https://example.com/a.png", "What?"], b"", "ipe"),
        (["", "What?"], b"", "name is empty"),
        (["-", "What?"], b"", "Nothing came on stdin"),
        (["-", "What?"], b"cat.png\ndog.png\n", "names of pictures"),
        (["cat.png", "What?", "--crop", "1,2,3"], b"", "not a region"),
        (["cat.png", "What?", "--schema", "{"], b"", "not valid JSON"),
        (["cat.png", "What?", "--draw", "cat.png"], b"", "would overwrite"),
        (["cat.png", "What?", "--temperature", "nan"], b"", "--temperature"),
        (["cat.png", "What?", "--backend", "onxx"], b"", "no back end called 'onxx'"),
        (["cat.png", "What?", "--beams", "2"], b"", "cannot do a beam search"),
        (["-c", "What?"], b"", "no stored chat"),
    ],
)
def test_bad_input_exits_2_before_any_model_loads(scripted, arguments, stdin, told):
    result = vlmchat("ask", *arguments, stdin=stdin)
    assert (result.returncode, result.stdout) == (2, "") and told in result.stderr
    assert not scripted.seen("load")


def test_an_answer_cannot_steer_the_terminal_and_reasoning_stays_off_stdout(scripted):
    scripted.set(answer="<think>Hm\x1b[1m.</think>a\x1b]52;c;x\x07\x9b2J\x7fb")
    shown, exact = vlmchat("ask", "cat.png", "?", "--think"), vlmchat("ask", "cat.png", "?", "--json")
    assert shown.stdout == "a␛]52;c;x␇\ufffd2J\ufffdb\n" and "Hm␛[1m.\n" in shown.stderr
    assert exact.stdout.strip().isprintable() and "Hm" not in exact.stderr
    assert json.loads(exact.stdout)["text"] == "a\x1b]52;c;x\x07\x9b2J\x7fb"


def test_a_schema_is_shown_and_obeyed_and_half_an_answer_is_an_error(scripted):
    scripted.set(answer="I would rather not write JSON.")
    result = vlmchat("ask", "cat.png", "Which?", "--schema", SCHEMA)
    assert json.loads(result.stdout) in ({"animal": "cat"}, {"animal": "dog"})
    assert SCHEMA in scripted.seen()[0]["turns"][0][1]
    cut = vlmchat("ask", "cat.png", "Which?", "--schema", SCHEMA, "--max-tokens", "4")
    assert (cut.returncode, cut.stdout) == (1, "") and "cut off after 4 tokens" in cut.stderr


def test_boxes_are_drawn_and_given_in_the_originals_pixels(scripted):
    scripted.set(answer='[{"bbox_2d": [0, 0, 500, 1000], "label": "cat"}]')
    locate = ["ask", "-m", tiny_folder("qwen3_vl"), "cat.png", "Where?", "--crop", "24,8,40,40", "--draw"]
    answer = json.loads(vlmchat(*locate, "out.png", "--json").stdout)
    assert answer["boxes"] == [{"image": 0, "label": "cat", "x": 24, "y": 8, "width": 20, "height": 40}]
    assert any(red != green for red, green, _ in Image.open("out.png").get_flattened_data())
    scripted.set(answer="Nowhere.")
    nothing = vlmchat(*locate, "none.png")
    assert (nothing.returncode, nothing.stdout) == (1, "Nowhere.\n") and not Path("none.png").exists()


def test_ctrl_c_exits_130_stops_the_model_and_keeps_the_partial_answer(scripted):
    scripted.set(answer="xyz and more", hold=3)
    with start_vlmchat("ask", "cat.png", "?", "--save") as process:
        assert process.stdout.read(3) == "xyz"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()
    assert scripted.wait_for("ended")["tokens"] == 3
    last = History().latest().saved[-1]
    assert (last.turn.text, last.ending) == ("xyz", "stopped")


def test_a_reader_that_leaves_ends_the_command_quietly_and_a_full_disk_does_not(scripted):
    scripted.set(answer="x" * 900, hold=3)
    with start_vlmchat("ask", "cat.png", "?") as process:
        process.stdout.read(3)
        process.stdout.close()
        scripted.set(hold=None)
        assert process.wait() == 0 and process.stderr.read().count("\n") == 1
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as full, start_vlmchat("ask", "cat.png", "?", stdout=full) as process:
            assert process.wait() == 1 and "Cannot write the output: the disk is full" in process.stderr.read()


def test_a_chat_is_saved_at_a_terminal_and_goes_on_with_its_pictures(scripted):
    vlmchat("ask", "dog.png", "Piped?")
    assert History().latest() is None
    ours, theirs = pty.openpty()
    with start_vlmchat("ask", "cat.png", "What?", "-s", "Be brief.", "--detail", "low", stdout=theirs) as process:
        assert process.wait() == 0
    os.close(ours), os.close(theirs)
    expected = seen("cat.png")
    Path("cat.png").unlink()
    assert vlmchat("ask", "-c", "Sure?", "--save").stderr == ""
    job = scripted.seen()[-1]
    assert job["turns"] == [["user", "What?"], ["assistant", "You asked about 1 picture: What?"], ["user", "Sure?"]]
    assert (job["pictures"], job["system"], job["detail"]) == ([expected], "Be brief.", "low")
    assert [summary.turns for summary in History().list()] == [4]


def test_c_takes_no_chat_that_the_user_may_not_mean(scripted):
    vlmchat("ask", "cat.png", "Private?", "--save")
    with socket.create_server(("127.0.0.1", 0)) as server:
        elsewhere = vlmchat("ask", "-c", "And?", "--url", f"127.0.0.1:{server.getsockname()[1]}")
        assert not select.select([server], [], [], 0)[0]
    assert elsewhere.returncode == 2 and "on this machine" in elsewhere.stderr and "--chat 1" in elsewhere.stderr
    vlmchat("ask", "dog.png", "Unsaved?")
    older = vlmchat("ask", "-c", "And?")
    assert older.returncode == 2 and "not saved" in older.stderr and "--chat 1" in older.stderr
    vlmchat("ask", "--chat", "1", "Named?", "--save")
    vlmchat("ask", "-c", "Now?")
    assert [text for role, text in scripted.seen()[-1]["turns"] if role == "user"] == ["Private?", "Named?", "Now?"]
    assert len(scripted.seen()) == 4


def test_reasoning_that_uses_up_the_limit_is_a_failure(scripted):
    scripted.set(answer="<think>" + "Let me see. " * 9)
    result = vlmchat("ask", "cat.png", "?", "--max-tokens", "20", "--json", "--save")
    assert (result.returncode, result.stdout, History().latest()) == (1, "", None)
    assert "reasoning used up the limit of 20 tokens" in result.stderr and "--max-tokens" in result.stderr


def test_json_names_only_the_pictures_that_a_full_context_kept(scripted):
    scripted.set(context_tokens=300, answer="Yes.")
    assert vlmchat("ask", "cat.png", "x" * 150, "--save").returncode == 0
    result = vlmchat("ask", "-c", "dog.png", "y" * 150, "--json")
    named = [[image["width"], image["height"], image["sha256"]] for image in json.loads(result.stdout)["images"]]
    assert named == scripted.seen()[-1]["pictures"] == [seen("dog.png")]


def test_the_real_model_reads_a_word_and_another_after_the_file_is_overwritten(starter_home):
    for word in ("TIGER", "PIANO"):
        sign(word, (200, 120)).save("sign.png")  # one tile
        result = vlmchat("ask", "sign.png", "What word is written here?", "--max-tokens", "16", "--backend", "cpu")
        assert word in result.stdout.upper()
    schema = '{"type": "object", "properties": {"word": {"enum": ["TIGER", "PIANO"]}}, "required": ["word"]}'
    result = vlmchat("ask", "sign.png", "What word is written here?", "--schema", schema, "--backend", "cpu")
    assert json.loads(result.stdout) in ({"word": "TIGER"}, {"word": "PIANO"}), "its tokenizer can be constrained"
