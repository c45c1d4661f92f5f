"""The pixel steps that families share: resize, normalise and cut into patches."""

from dataclasses import dataclass, field
from math import ceil

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmchat.families.checkpoint import Config
from vlmchat.families.spec import Floats, Ints, Patches
from vlmchat.request import Picture

Pixels = NDArray[np.uint8 | np.float32]
"""`[height, width, 3]`, with levels from 0 to 255. A pair of frames has two reds, two greens and two blues."""


@dataclass(eq=False)
class View:
    """A tile as the resizes and crops that make it, which a back end may do on its own device."""

    source: "Pixels | View"
    size: tuple[int, int]
    """The tile's width and height."""
    resample: Image.Resampling = Image.Resampling.BICUBIC
    corner: tuple[int, int] | None = None
    """Where it is cut from the source, left and top. Without one, the whole source is resized."""
    _image: Image.Image | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, tile: Image.Image | Pixels) -> "View":
        """For a tile that has its size already."""
        source = np.asarray(tile)
        return cls(source, (source.shape[1], source.shape[0]))

    def squares(self, side: int) -> list["View"]:
        """Its tiles, row by row."""
        corners = [(left, top) for top in range(0, self.size[1], side) for left in range(0, self.size[0], side)]
        return [View(self, (side, side), corner=corner) for corner in corners]

    def image(self) -> Image.Image:
        """It is kept, as several tiles may be cut from it."""
        if self._image is None:
            source = self.source.image() if isinstance(self.source, View) else Image.fromarray(self.source)
            if self.corner:
                left, top = self.corner
                self._image = source.crop((left, top, left + self.size[0], top + self.size[1]))
            else:
                self._image = source.resize(self.size, self.resample)
        return self._image

    def levels(self) -> Pixels:
        if not isinstance(self.source, View) and self.source.shape[1::-1] == self.size:
            return self.source
        return np.asarray(self.image())


def to_array(picture: Picture) -> Pixels:
    """Without a copy."""
    return np.frombuffer(picture.rgb, np.uint8).reshape(picture.height, picture.width, 3)


def to_image(picture: Picture) -> Image.Image:
    return Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)


def resampling(preprocessor: Config) -> Image.Resampling:
    return Image.Resampling(preprocessor.get("resample", Image.Resampling.BICUBIC))


def resize(image: Image.Image, width: int, height: int, preprocessor: Config) -> Image.Image:
    return image.resize((width, height), resampling(preprocessor))


def canvas_size(width: int, height: int, aspect: int) -> tuple[int, int]:
    """The size to which a strip is padded, so that it is at most `aspect` times as long as it is wide."""
    return max(width, ceil(height / aspect)), max(height, ceil(width / aspect))


def pad(image: Image.Image, width: int, height: int) -> Image.Image:
    """The image in the top left corner of a white one."""
    if image.size == (width, height):
        return image
    canvas = Image.new("RGB", (width, height), "white")
    canvas.paste(image)
    return canvas


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def middle_square(image: Image.Image, short: int, side: int, preprocessor: Config) -> Image.Image:
    """CLIP's way: scale the short edge to `short`, and keep the middle `side` pixels each way."""
    # A long strip would grow to gigabytes, nearly all of it to be cut off.
    image = _middle(image, *(min(length, 100 * min(image.size)) for length in image.size))
    width, height = (int(short * length / min(image.size)) for length in image.size)
    return _middle(resize(image, width, height, preprocessor), side, side)


def padded_square(image: Image.Image, side: int, colour: tuple[int, ...], preprocessor: Config) -> Image.Image:
    """The whole image, scaled to fit the middle of a square."""
    width, height = (max(round(side * length / max(image.size)), 1) for length in image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(resize(image, width, height, preprocessor), ((side - width) // 2, (side - height) // 2))
    return square


def frugal_grid(width: int, height: int, side: int, most_tiles: int, most_in_line: int) -> tuple[int, int]:
    """Columns and rows: the fewest tiles that keep the most resolution along the picture's worse-off axis."""
    grids = [
        (columns, rows)
        for columns in range(1, min(ceil(width / side), most_in_line) + 1)
        for rows in range(1, min(ceil(height / side), most_in_line) + 1)
        if columns * rows <= max(most_tiles, 1)
    ]
    return max(grids, key=lambda grid: (min(grid[0] / width, grid[1] / height, 1 / side), -grid[0] * grid[1]))


def cut(source: Pixels, width: int, height: int | None = None) -> list[Pixels]:
    """Tiles, row by row, square unless `height` is given. Those at the far edges end with the source."""
    height = height or width
    corners = [(left, top) for top in range(0, source.shape[0], height) for left in range(0, source.shape[1], width)]
    return [source[top : top + height, left : left + width] for left, top in corners]


def normalisation(preprocessor: Config) -> Floats:
    """`[2, 3]`: what each channel's levels are multiplied by, and what is then added."""
    mean, std = (
        np.array(preprocessor[key], np.float32) * np.ones(3, np.float32) for key in ("image_mean", "image_std")
    )
    return np.stack([np.float32(preprocessor.get("rescale_factor", 1 / 255)) / std, -mean / std])


def normalise(source: Pixels, normalisation: Floats) -> Floats:
    """From `[height, width, channels]` to `[channels, height, width]`."""
    values = np.empty((source.shape[2], *source.shape[:2]), np.float32)
    factors = normalisation.repeat(len(values) // 3, axis=1)
    for plane, levels, scale, shift in zip(values, source.transpose(2, 0, 1), *factors, strict=True):
        np.multiply(levels, scale, out=plane)
        plane += shift
    return values


def merge_order(rows: int, columns: int, merge: int) -> Ints:
    """The patches' row-major indices, ordered so that each `merge` x `merge` square is consecutive."""
    grid = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge)
    return grid.transpose(0, 2, 1, 3).ravel()


def table_patches(width: int, height: int, patch: int, merge: int = 1, first_row: int = 0) -> Patches:
    """For an encoder that has one learned position for each patch, from `first_row` of its table on."""
    order = merge_order(height // patch, width // patch, merge)
    return Patches(patch, merge, table_rows=order[None] + first_row, table_weights=np.ones((1, len(order)), np.float32))
