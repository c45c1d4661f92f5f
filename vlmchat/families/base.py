"""What a back end may ask of a family, and the prompt building that all families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import Box, PictureCost
from vlmchat.families import pixels
from vlmchat.families.boxes import Frame, find_boxes
from vlmchat.families.checkpoint import Checkpoint, Config
from vlmchat.families.detail import choose_layout, pixel_budgets
from vlmchat.families.layers import LLAMA_DEFAULTS, is_llama_style, rotary
from vlmchat.families.prompt import Layout, Prompt, Slot
from vlmchat.families.spec import DecoderSpec, Feature, Floats, Ints, Patches, VisionSpec
from vlmchat.families.template import ChatTemplate
from vlmchat.request import Detail, Picture, Request, Sampling


class Family(ABC):
    """One architecture, bound to one checkpoint. Geometry and prompts need no weights and no runtime."""

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` in `config.json` that this family claims."""
    keeps_history: ClassVar[bool] = True
    wiring: ClassVar[Literal["spliced", "prefix", "cross"] | None] = "spliced"
    """How transformers' model takes a picture: inside its own forward pass, as rows that a separate encoder puts
    before the text, or by cross-attention to a separate encoder. `None` where transformers has no such model."""
    overflows_float16: ClassVar[bool] = False
    """Its activations pass 65504, so it needs bfloat16 or float32 even on a card that is slow at them."""
    text_defaults: ClassVar[Config] = {}
    """Where the language model's defaults differ from Llama's."""
    usual_generation: ClassVar[Config] = {}
    """The family's published settings, for a checkpoint that has no `generation_config.json`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.text = ChatTemplate(checkpoint)

    def recognised(self) -> bool:
        """Whether a checkpoint with one of `model_types` really is of this design."""
        return True

    def unsupported_by(self, features: Collection[Feature]) -> str | None:
        """Why a back end that runs specs, and has these features, cannot run this model. JSON files tell."""
        return "It runs only ViT encoders with decoder-only language models that have a family file."

    @cached_property
    def text_config(self) -> Config:
        config = self.checkpoint.config
        return LLAMA_DEFAULTS | self.text_defaults | (config.get("text_config") or config.get("llm_config") or config)

    @property
    def context_tokens(self) -> int:
        """The longest sequence that the model was trained for."""
        return int(self.text_config["max_position_embeddings"])

    @cached_property
    def picture_token(self) -> int:
        """The id of the placeholder that a row of features replaces."""
        config = self.checkpoint.config
        return int(config["image_token_id"] if "image_token_id" in config else config["image_token_index"])

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        sources = self._published_generation, self.checkpoint.config, self.text_config
        published = next((each["eos_token_id"] for each in sources if each.get("eos_token_id") is not None), None)
        named = self.text.tokenizer.token_to_id(self.text.named_tokens.get("eos_token", ""))
        tokens = [*(published if isinstance(published, list) else [published]), named]
        return frozenset(token for token in tokens if token is not None)

    def token(self, text: str) -> int:
        """The id of a special token that the design needs."""
        index: int | None = self.text.tokenizer.token_to_id(text)
        if index is None:
            raise self.checkpoint.damaged("tokenizer_config.json", f"the tokenizer has no {text}")
        return index

    @cached_property
    def _published_generation(self) -> Config:
        return self.checkpoint.json("generation_config.json")

    def generation_config(self, thinking: bool) -> Config:
        """The published sampling settings, by transformers' names. Some are only on the model's card."""
        own = self._published_generation
        return own if own and not self.checkpoint.is_gguf else self.usual_generation | own

    def settle(self, sampling: Sampling, thinking: bool = False) -> Sampling:
        """`sampling`, with the model's published settings in place of each temperature, cut-off or penalty it lacks."""
        published = {name: value for name, value in self.generation_config(thinking).items() if value is not None}
        defaults: Config = {
            "temperature": published.get("temperature", 1.0) if published.get("do_sample") else 0.0,
            "top_k": max(published.get("top_k", 0), 0),
            "top_p": published.get("top_p") or 1.0,
            "repetition_penalty": float(published.get("repetition_penalty") or 1.0),
            "presence_penalty": published.get("presence_penalty", 0.0),
            "frequency_penalty": published.get("frequency_penalty", 0.0),
        }
        return replace(sampling, **{name: value for name, value in defaults.items() if getattr(sampling, name) is None})

    @abstractmethod
    def layout(self, width: int, height: int, detail: Detail, max_pixels: int) -> Layout:
        """`low` is one tile and `high` the published preprocessing. `auto` does not enlarge or pass `max_pixels`."""

    @abstractmethod
    def tiles(self, picture: Picture, layout: Layout) -> list[Floats]:
        """The normalised `[3, height, width]` inputs of the vision encoder, in the order of their features."""

    def transformers_inputs(self, slots: Sequence[Slot]) -> dict[str, NDArray[Any]]:
        """These pictures as keyword arguments of the reference model."""
        return {"pixel_values": np.stack(self.all_tiles(slots))}

    @property
    def placeholder(self) -> str:
        """What the chat template writes for a picture."""
        return str(self.text.tokenizer.id_to_token(self.picture_token))

    def picture_text(self, layout: Layout) -> str:
        """What replaces the placeholder: `layout.tokens` picture tokens, and any markers around them."""
        return self.placeholder * layout.tokens

    def frame(self, slot: Slot) -> Frame | None:
        """What the coordinates in an answer refer to, for families that answer with them."""
        return None

    def picture_notices(self, slot: Slot) -> list[str]:
        """What the model does not see of this picture."""
        return []

    def notices(self, request: Request, prompt: Prompt) -> list[str]:
        """What the user should know about the way this request reaches the model."""
        newest = prompt.slots[len(prompt.slots) - len(request.turns[-1].pictures) :]
        return list(dict.fromkeys(notice for slot in newest for notice in self.picture_notices(slot)))

    def boxes(self, answer: str, prompt: Prompt) -> tuple[Box, ...]:
        """The places that `answer` points at, in the prompt's last picture."""
        frame = self.frame(prompt.slots[-1]) if prompt.slots else None
        return find_boxes(answer, prompt.slots[-1].picture, frame) if frame else ()

    def all_tiles(self, slots: Sequence[Slot]) -> list[Floats]:
        return [tile for slot in slots for tile in self.tiles(slot.picture, slot.layout)]

    def picture_layout(self, picture: Picture, detail: Detail, device: str) -> Layout:
        return choose_layout(self.layout, picture, detail, device)

    def layouts(self, pictures: Sequence[Picture], detail: Detail, device: str) -> list[Layout]:
        """For the pictures of one turn."""
        return [self.picture_layout(picture, detail, device) for picture in pictures]

    def cost(self, picture: Picture, detail: Detail, device: str) -> PictureCost | None:
        """`None` when only the loaded model can tell."""
        layout = self.picture_layout(picture, detail, device)
        return PictureCost(layout.width, layout.height, layout.tiles, layout.tokens)

    def largest_layout(self, detail: Detail, device: str) -> Layout | None:
        """Of the picture that costs the most tokens. `None` when only the loaded model can tell."""
        sides = [round(64 * 2 ** (step / 4)) for step in range(29)]
        sizes = [size for side in sides for size in ((side, sides[-1]), (sides[-1], side))]
        layouts = [self.layout(*size, detail, pixel_budgets(device)[1]) for size in sizes]
        return max(layouts, key=lambda layout: layout.tokens)

    def render(self, request: Request, literal: Callable[[str], str] | None = None) -> str:
        """The conversation as text, with one placeholder for each picture. `literal` disarms typed special tokens."""
        return self.text.render(request, self.placeholder, literal or self.text.literal)

    def tokens(self, texts: Sequence[str], layouts: Sequence[Layout]) -> list[int]:
        """The ids of these texts with a picture between each two."""
        pictures = [*map(self.picture_text, layouts), ""]
        return self.text.encode("".join(text + picture for text, picture in zip(texts, pictures, strict=True)))

    def prompt(self, request: Request, device: str) -> Prompt:
        pictures = [picture for turn in request.turns for picture in turn.pictures]
        layouts = [each for turn in request.turns for each in self.layouts(turn.pictures, request.detail, device)]
        texts = self.render(request).split(self.placeholder)
        if len(texts) != len(pictures) + 1:
            raise self.lost_pictures()
        ids = np.array(self.tokens(texts, layouts), np.int64)
        return self.with_positions(ids, self.slots(ids, pictures, layouts)).at_length(len(ids))

    def last_picture(self, request: Request) -> tuple[int, Picture | None]:
        """For a model that sees one picture: the index of the last turn that has any, and its picture."""
        index = max((index for index, turn in enumerate(request.turns) if turn.pictures), default=0)
        pictures = request.turns[index].pictures
        if len(pictures) > 1:
            raise InputError(
                f"{self.title} sees one picture at a time, and this message has {len(pictures)}.",
                "Ask about them one by one (--pages chooses a page), or choose another model.",
            )
        return index, pictures[0] if pictures else None

    def slots(self, ids: Ints, pictures: Sequence[Picture], layouts: Sequence[Layout]) -> tuple[Slot, ...]:
        """Share out the picture tokens among `ids`, which must be as many as the layouts say."""
        found = np.flatnonzero(ids == self.picture_token)
        if len(found) != sum(layout.tokens for layout in layouts):
            raise self.lost_pictures()
        indices = np.split(found, np.cumsum([layout.tokens for layout in layouts], dtype=int))
        return tuple(map(Slot, pictures, layouts, indices))

    def with_positions(self, ids: Ints, slots: tuple[Slot, ...]) -> Prompt:
        """Give the tokens their positions."""
        return Prompt(ids, slots)

    def lost_pictures(self) -> VlmchatError:
        return VlmchatError(
            f"The chat template and tokenizer in {self.checkpoint.folder} do not give each picture its place.",
            "Fetch the model again, or choose another.",
        )


class SpecFamily(Family):
    """A family that describes its ViT, projector and decoder as specs, for our own back ends to run."""

    features: tuple[Feature, ...] = ()
    """What its specs need, told by the config alone."""

    def unsupported_by(self, features: Collection[Feature]) -> str | None:
        missing = [feature for feature in self.features if feature not in features]
        return f"This model has {' and '.join(missing)}, which it does not run." if missing else None

    def recognised(self) -> bool:
        return is_llama_style(self.text_config)

    @property
    @abstractmethod
    def vision(self) -> VisionSpec: ...

    @property
    @abstractmethod
    def decoder(self) -> DecoderSpec: ...

    @abstractmethod
    def views(self, picture: Picture, layout: Layout) -> list[pixels.View]:
        """What becomes `tiles`."""

    @cached_property
    def normalisation(self) -> Floats:
        return pixels.normalisation(self.checkpoint.preprocessor)

    def tile(self, view: pixels.View) -> Floats:
        return pixels.normalise(view.levels(), self.normalisation)

    def tiles(self, picture: Picture, layout: Layout) -> list[Floats]:
        return [self.tile(view) for view in self.views(picture, layout)]

    @abstractmethod
    def patches(self, width: int, height: int) -> Patches:
        """For a tile of this size."""

    def arrange(self, layout: Layout) -> tuple[Ints, Floats] | None:
        """For a picture whose rows are not simply its tiles' rows in order: `(order, extra)`.

        The picture's features are then `concatenate([*tile rows, extra])[order]`, with `extra` as `[rows, hidden]`.
        """
        return None

    def join(self, layout: Layout, features: Sequence[Floats]) -> Floats:
        """A picture's features `[1 + taps, tokens, hidden]`, from those of its tiles."""
        if (arranged := self.arrange(layout)) is None:
            return np.concatenate(features, axis=1)
        order, extra = arranged
        return np.concatenate([*features, extra[None]], axis=1)[:, order]

    def with_positions(self, ids: Ints, slots: tuple[Slot, ...]) -> Prompt:
        return Prompt(ids, slots, rotary(self.text_config))
