"""Resizing on the card against Pillow."""

import numpy as np
import pytest
from PIL import Image

from tests.cuda.running import DEVICES, ON_GPU
from vlmchat.families.pixels import View

torch = pytest.importorskip("torch")

from vlmchat.backends.cuda import pixels  # noqa: E402


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def assert_like_pillow(actual, view):
    gaps = np.abs(actual.cpu().numpy().astype(int) - view.levels())
    assert gaps.max() <= 1 and gaps.mean() < 0.03


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize(
    ("old", "new"), [((301, 145), (288, 160)), ((1, 1), (56, 56)), ((896, 12), (56, 56)), ((64, 1024), (64, 64))]
)
def test_few_levels_differ_from_pillow_and_by_one(old, new, resample, device, monkeypatch):
    monkeypatch.setattr(pixels, "_PIXELS_AT_ONCE", 10_000)
    view = View(noise(*old), new, resample)
    assert_like_pillow(pixels.resize(torch.tensor(view.source, device=device), *new, resample), view)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize(
    ("old", "new", "resample"),
    [
        ((4032, 3024), (2048, 1536), Image.Resampling.BICUBIC),
        ((9000, 100), (8, 8), Image.Resampling.BICUBIC),
        ((301, 145), (64, 64), Image.Resampling.LANCZOS),
    ],
)
def test_a_photo_a_steep_shrink_and_a_filter_that_the_card_lacks(old, new, resample, device):
    view = View(noise(*old), new, resample)
    assert_like_pillow(pixels.levels(view, torch.device(device)), view)
