"""`vlmchat.ask` and `vlmchat.stream`."""

from itertools import accumulate

import pytest
from PIL import Image

import vlmchat
from tests.drawing import as_picture, sign


async def test_ask_takes_paths_bytes_and_images_even_inside_an_event_loop(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("VLMCHAT_KEEP_ALIVE", "60")
    upright, path = sign("A", (64, 48)), tmp_path / "sideways.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(path, exif=exif)
    answer = vlmchat.ask("What?", [path, str(path), path.read_bytes(), Image.open(path)], detail="low", stop="What")
    assert (answer.text, answer.finish_reason, answer.backend) == ("You asked about 4 pictures: ", "stop", "scripted")
    assert scripted.seen()[0]["pictures"] == [[64, 48, as_picture(upright).sha256]] * 4

    assert vlmchat.ask("How many?", path, schema={"const": {"n": 1}}).data == {"n": 1}
    cut = vlmchat.ask("?", model=scripted.folder, max_tokens=1)
    assert cut.finish_reason == "length" and "cut off" in cut.notices[0]


def test_closing_a_stream_stops_the_model(scripted):
    scripted.set(answer="xyz and more", hold=2)
    pieces = vlmchat.stream("?")
    assert next(text for text in accumulate(pieces) if len(text) > 1) == "xy"
    pieces.close()
    assert scripted.wait_for("ended")["tokens"] == 2


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "told"),
    [
        (["What?", "gone.png"], {}, vlmchat.InputError, "gone.png"),
        (["photo.jpg", "What is this?"], {}, vlmchat.InputError, "question must come first"),
        (["What?"], {"detail": "hihg"}, vlmchat.InputError, "Did you mean high"),
        (["What?"], {"max_tokens": 0}, vlmchat.InputError, "max_tokens"),
        (["What?"], {"schema": {"type": "text"}}, vlmchat.InputError, "schema is wrong"),
        (["What?"], {"temprature": 1}, TypeError, "temprature"),
        (["What?", 3], {}, TypeError, "not int"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(scripted, arguments, options, kind, told):
    with pytest.raises(kind, match=told):
        vlmchat.ask(*arguments, **options)
    assert not scripted.seen("load")
