"""At `--detail high`, a Qwen gets what transformers' processor makes of a clip, and gives transformers' logits."""

from dataclasses import replace

import numpy as np
import pytest
from transformers.video_utils import load_video

from tests.contract import runners
from tests.contract.conversations import blotches
from tests.contract.truth import greedy, truth
from tests.documents.drawn import film
from tests.tiny import tiny_folder
from vlmchat.engine.check import trace
from vlmchat.families import open_family
from vlmchat.pictures.edit import to_image
from vlmchat.pictures.load import load
from vlmchat.request import Sampling

QUESTION = "What happens?"


async def both(asker, path, name, frames=27):
    """Our request for a clip, and the processor's inputs."""
    film(path, [(index / 10, to_image(blotches(index, (150, 100)))) for index in range(frames)])
    asker.family = open_family(tiny_folder(name))
    await asker(load(path, any_length=True).pictures, QUESTION, detail="high")

    processor = truth(name).processor
    sample = processor.video_processor.sample_frames
    video, about = load_video(
        str(path), backend="pyav", sample_indices_fn=lambda metadata, **_: sample(metadata, fps=2)
    )
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    text = text.replace("<|image_pad|>", "<|video_pad|>")  # The only way in which the published templates differ.
    inputs = processor(text=text, videos=[video], video_metadata=[about], do_sample_frames=False, return_tensors="pt")
    return asker.requests[0], inputs


@pytest.mark.parametrize(("name", "frames"), [("qwen2_5_vl", 37), ("qwen3_vl", 27), ("qwen3_5", 3)])
async def test_the_prompt_and_the_pixels_are_the_processors(asker, tmp_path, name, frames):
    request, inputs = await both(asker, tmp_path / "a.mp4", name, frames)
    prompt = asker.family.prompt(request, "cpu")
    assert prompt.ids.tolist() == inputs["input_ids"][0].tolist()
    ours = asker.family.transformers_inputs(prompt.slots)["pixel_values"]
    level = asker.family.normalisation[0].max()
    np.testing.assert_allclose(ours, inputs["pixel_values_videos"], rtol=0, atol=2.01 * level)  # Resizers round apart.


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.slow] * (backend != "cpu"))
        for name in ("qwen2_5_vl", "qwen3_vl")
        for backend in ("cpu", "onnx", "cuda", "transformers")
    ],
)
async def test_a_back_end_gives_transformers_logits(asker, tmp_path, name, backend):
    request, inputs = await both(asker, tmp_path / "a.mp4", name, 37)
    ours = asker.family.transformers_inputs(asker.family.prompt(request, "cpu").slots)["pixel_values"]
    inputs["pixel_values_videos"] = inputs["pixel_values_videos"].new_tensor(ours)
    expected = greedy(truth(name).model, inputs, 3)
    loop = runners.load(tiny_folder(name), backend, tmp_path)
    got = trace(loop, replace(request, sampling=Sampling(3, temperature=0, repetition_penalty=1, presence_penalty=0)))
    loop.close()
    np.testing.assert_allclose(got.logits, expected.logits, rtol=0, atol=2e-3)
