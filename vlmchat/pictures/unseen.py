"""A picture for timings."""

import os

from vlmchat.request import Picture

SIZE = 2048, 1536


def unseen_picture() -> Picture:
    """Blobs of random colour, which no cache can hold yet."""
    from PIL import Image

    image = Image.frombytes("RGB", (8, 6), os.urandom(8 * 6 * 3)).resize(SIZE, Image.Resampling.BICUBIC)
    return Picture.of(*SIZE, image.tobytes())
