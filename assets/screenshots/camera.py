"""The app's screen as a picture, drawn cell by cell in DejaVu Sans Mono."""

from functools import cache
from itertools import compress, product

from PIL import Image, ImageDraw, ImageFont
from rich.cells import cell_len
from textual.app import App

from vlmchat.tui.pictures.blocks import SHAPES

CELL = 9, 18
_BLOCKS = SHAPES | {"▄": (0, 0, 1, 1), "█": (1, 1, 1, 1)}
"""Drawn as rectangles, as terminals do, so that they meet without seams."""


@cache
def _font(bold: bool) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"DejaVuSansMono{'-Bold' * bold}.ttf", 15)


def photograph(app: App[None]) -> Image.Image:
    width, height = CELL
    image = Image.new("RGB", (app.size.width * width, app.size.height * height))
    draw = ImageDraw.Draw(image)
    for row, strip in enumerate(app.screen._compositor.render_strips()):
        x, y = 0, row * height
        for text, style, _ in strip:
            ink = style.color.get_truecolor() if style and style.color else "grey"
            paper = style.bgcolor.get_truecolor() if style and style.bgcolor else app.current_theme.background
            if style and style.reverse:
                ink, paper = paper, ink
            if text:
                draw.rectangle((x, y, x + cell_len(text) * width - 1, y + height - 1), paper)
            for character in text:
                if block := _BLOCKS.get(character):
                    across, down = (x, x + width // 2, x + width), (y, y + height // 2, y + height)
                    for i, j in compress(product((0, 1), repeat=2), block):
                        draw.rectangle((across[j], down[i], across[j + 1] - 1, down[i + 1] - 1), ink)
                elif character != " ":
                    draw.text((x, y), character, ink, _font(bool(style and style.bold)))
                x += cell_len(character) * width
    return image
