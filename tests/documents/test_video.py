import base64
import json
import re
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.documents.drawn import film, slide
from tests.drawing import sign
from tests.pictures.files import distance, quarters
from tests.scripted.fixtures import vlmchat
from tests.server.running import client_of, serving
from tests.tiny import tiny_folder
from vlmchat.errors import InputError
from vlmchat.families import open_family
from vlmchat.pictures.edit import to_image
from vlmchat.pictures.load import load
from vlmchat.pictures.selection import parse_stretch

SCREENS = {0: "Total: 120", 3: "Total: 475", 11: "Saved", 12: "Total: 120"}


def recording(path, **options):
    """Four screens in fourteen seconds."""
    shown = [SCREENS[max(start for start in SCREENS if start <= half / 2)] for half in range(28)]
    return film(path, [(half / 2, slide(words)) for half, words in enumerate(shown)], rate=2, **options)


def attached(path, **options):
    return load(path, any_length=True, **options).pictures


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mov", {}), ("a.mkv", {}), ("a.webm", {"codec": "libvpx"}), ("live.mkv", {"live": "1"})],
)
async def test_a_screen_recording_gives_each_screen_once(asker, tmp_path, name, options):
    seen = await asker(attached(recording(tmp_path / name, **options)), "What happens?")
    assert seen.videos[0].times_s == tuple(SCREENS)
    frames = asker.requests[0].turns[0].pictures
    assert all(
        distance(to_image(frame), slide(words)) < 2 for frame, words in zip(frames, SCREENS.values(), strict=True)
    )


async def test_a_variable_frame_rate_and_a_part_keep_the_real_times(asker, tmp_path):
    path = film(tmp_path / "a.mkv", [(time_s, slide(words)) for time_s, words in SCREENS.items()])
    seen = await asker(attached(path, stretch=parse_stretch("5", "0:11.5")), "What happens?")
    assert seen.videos[0].times_s == (5, 11)
    assert distance(to_image(seen.pictures[0]), slide(SCREENS[3])) < 2
    with pytest.raises(InputError, match=r"it ends at 0:12"):
        attached(path, stretch=parse_stretch("1:00", None))


async def test_an_animated_gif_is_a_video_unless_a_frame_is_chosen(asker, tmp_path):
    first, *others = map(slide, SCREENS.values())
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=others, duration=[3000, 8000, 1000, 2000])
    assert (await asker(attached(path), "What happens?")).videos[0].times_s == tuple(SCREENS)
    assert attached(path, pages="2")[0].origin is None


async def test_a_change_of_colour_alone_makes_a_new_frame(asker, tmp_path):
    lights = [(0, Image.new("RGB", (64, 64), (255, 0, 0))), (2, Image.new("RGB", (64, 64), (0, 130, 0)))]  # one grey
    assert (await asker(attached(film(tmp_path / "a.mkv", lights)), "What happens?")).videos[0].times_s == (0, 2)


async def test_a_long_moving_video_is_spread_over_the_budget(asker, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (300, 4, 4, 3), np.uint8)
    timed = [(2 * index, Image.fromarray(each).resize((32, 32))) for index, each in enumerate(noise)]
    path = film(tmp_path / "a.mp4", timed, rate=1, options={"g": "5"})
    times = (await asker(attached(path), "What happens?", detail="low")).videos[0].times_s
    assert len(times) == 8 and times[0] == 0 and times[-1] > 560 and max(np.diff(times)) < 150
    assert "between them is missed" in asker.notices


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_video_is_turned_upright(tmp_path, degrees):
    timed = [(0, quarters().rotate(-degrees, expand=True))]
    path = film(tmp_path / "a.mov", timed, prepare=lambda stream: stream.set_display_rotation(degrees))
    assert distance(to_image(attached(path)[0]), quarters()) < 6


def test_hdr_is_tone_mapped(tmp_path):
    def hlg(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9

    path = film(tmp_path / "a.mov", [(0, Image.new("RGB", (32, 32), (191,) * 3))], prepare=hlg)
    assert min(attached(path)[0].rgb) > 240


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name, options):
    data = (path := recording(tmp_path / name, options={"g": "2"}, **options)).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(InputError, match=r"cut short|incomplete"):
        attached(path)


def test_sound_alone_is_refused(tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        sound, frame = (
            container.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f"), "fltp", "mono"),
        )
        frame.sample_rate = 8000
        container.mux([*sound.encode(frame), *sound.encode()])
    with pytest.raises(InputError, match="only sound"):
        attached(path)


async def test_qwen_gets_neighbours_as_pairs_and_a_screen_by_itself(asker, tmp_path):
    asker.family = open_family(tiny_folder("qwen3_vl"))
    path = film(
        tmp_path / "a.mkv", [(0, slide("One")), (0.5, slide("Two")), (3, slide("Three")), (3.5, slide("Three"))], rate=2
    )
    assert (await asker(attached(path), "What happens?")).videos[0].times_s == (0, 0.5, 3)
    assert [each.rgb == each.pair.second for each in asker.requests[0].turns[0].pictures] == [False, True]
    assert re.findall(r"<([\d.]+) seconds>", asker.family.render(asker.requests[0])) == ["0.2", "3.0"]


def test_inspect_draws_a_contact_sheet(tmp_path):
    result = vlmchat("inspect", recording(tmp_path / "a.mp4"), "--to", "12", "--json", "-o", tmp_path / "sheet.png")
    assert json.loads(result.stdout)["times_s"] == [0, 3, 11]
    assert Image.open(tmp_path / "sheet.png").width > 2 * 384


async def test_the_server_takes_a_video_url(scripted, tmp_path):
    url = "data:video/mp4;base64," + base64.b64encode(recording(tmp_path / "a.mp4").read_bytes()).decode()
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What happens?"}]
    async with serving(scripted.choice) as address, client_of(address) as client:
        await client.chat.completions.create(model="", messages=[{"role": "user", "content": content}])
    assert len(scripted.seen()[0]["pictures"]) == len(SCREENS)


@pytest.fixture
def smolvlm2():
    """The real weights, which it downloads."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", allow_patterns=wanted))


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [5, 80])
async def test_smolvlm2_gets_its_processors_prompt(asker, smolvlm2, tmp_path, seconds):
    from transformers import AutoProcessor
    from transformers.video_utils import load_video

    path = film(tmp_path / "a.mp4", [(n / 10, slide(str(n // 10))) for n in range(10 * seconds)])
    asker.family, asker.context_tokens = open_family(smolvlm2), 8192
    await asker(attached(path), "What happens?", detail="high")

    processor = AutoProcessor.from_pretrained(smolvlm2)
    frames, about = load_video(str(path), backend="pyav", sample_indices_fn=processor.video_processor.sample_frames)
    content = [{"type": "video"}, {"type": "text", "text": "What happens?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    expected = processor(
        text=text, videos=[[frames]], video_metadata=[[about]], do_sample_frames=False, size={"longest_edge": 512}
    )
    assert asker.family.prompt(asker.requests[0], "cpu").ids.tolist() == [*expected["input_ids"][0]]


@pytest.mark.slow
def test_smolvlm2_reads_a_clip(smolvlm2, tmp_path):
    path = film(tmp_path / "signs.mp4", [(n, sign(word)) for n, word in enumerate(["OPEN", "OPEN", "CLOSED"])], rate=1)
    said = vlmchat("ask", "-m", smolvlm2, path, "Which words appear in the video?", "--max-tokens", 60).stdout
    assert "OPEN" in said.upper() and "CLOSED" in said.upper()
