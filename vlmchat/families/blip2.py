"""BLIP-2 OPT: a ViT and a Q-Former turn one picture into a few rows, which stand before a plain text prompt."""

from functools import cached_property

import numpy as np

from vlmchat.families import pixels
from vlmchat.families.base import Family
from vlmchat.families.prompt import Layout, Prompt, Slot
from vlmchat.families.spec import Floats
from vlmchat.request import Detail, Picture, Request


class Blip2(Family):
    title = "BLIP-2 OPT"
    model_types = ("blip-2",)
    wiring = "prefix"

    def recognised(self) -> bool:
        return bool(self.text_config.get("model_type", "opt") == "opt")

    @cached_property
    def picture_token(self) -> int:
        """Older checkpoints have no such token. Any id will do, as its row is replaced."""
        return int(self.checkpoint.config.get("image_token_index") or self.text_config.get("pad_token_id", 1))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """A new line ends the answer, however it is spelled."""
        newlines = {index for token, index in self.text.tokenizer.get_vocab().items() if token.startswith("Ċ")}
        return super().end_tokens | newlines

    def layout(self, width: int, height: int, detail: Detail, max_pixels: int) -> Layout:
        side = self.checkpoint.vision_config.get("image_size", 224)
        return Layout(side, side, 1, self.checkpoint.config.get("num_query_tokens", 32))

    def tiles(self, picture: Picture, layout: Layout) -> list[Floats]:
        settings = self.checkpoint.preprocessor
        image = pixels.resize(pixels.to_image(picture), layout.width, layout.height, settings)
        return [pixels.normalise(np.asarray(image), pixels.normalisation(settings))]

    def prompt(self, request: Request, device: str) -> Prompt:
        """The turns since the last picture, chained. An empty question asks for a caption."""
        first, picture = self.last_picture(request)
        turns, words = request.turns[first:], [request.system]
        for turn in turns if turns[-1].text.strip() else ():
            text = " ".join(turn.text.split())
            if turn.role == "user":
                words.append(text and f"Question: {text} Answer:")
            else:
                words.append(text if text.endswith((".", "!", "?")) else f"{text}.")
        ids = self.text.encode(self.text.literal(" ".join(filter(None, words))))
        if picture is None:
            return Prompt(np.array(ids, np.int64))
        layout = self.picture_layout(picture, request.detail, device)
        ids = [self.picture_token] * layout.tokens + ids
        return Prompt(np.array(ids, np.int64), (Slot(picture, layout, np.arange(layout.tokens)),))

    def notices(self, request: Request, prompt: Prompt) -> list[str]:
        if len(request.turns) > 1 and request.turns[-1].pictures:
            return ["This model sees one picture at a time, so it starts afresh with the new one."]
        return []
