"""The loaded model as this package needs it: what fits into its context, and a way to ask it."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from vlmchat.backends import strips
from vlmchat.events import Done, Events, Text
from vlmchat.families import open_family
from vlmchat.families.base import Family
from vlmchat.request import Detail, Picture, Request, ResolvedModel

Ask = Callable[[Request], Events]

_GUESSED_CONTEXT, _GUESSED_PICTURE = 32_768, 1000
"""Tokens that are assumed of a model which does not tell."""
_MARKER_TOKENS = 10
_TEMPLATE_TOKENS = 100


@dataclass(frozen=True)
class Budget:
    """What fits into a model's context."""

    family: Family | None = None
    """`None` for a server's model."""
    device: str = ""
    context_tokens: int = _GUESSED_CONTEXT
    backend: str = ""

    @property
    def sees_one_picture(self) -> bool:
        return self.family is not None and strips.sees_one_picture(self.family)

    def known_tokens(self, picture: Picture, detail: Detail) -> int | None:
        """With the markers around its tiles."""
        cost = self.family.cost(picture, detail, self.device) if self.family else None
        return cost.tokens + 2 * cost.tiles + _MARKER_TOKENS if cost else None

    def tokens(self, picture: Picture, detail: Detail) -> int:
        return self.known_tokens(picture, detail) or _GUESSED_PICTURE

    def room(self, request: Request, *texts: str) -> int:
        """The tokens that the answer, the system prompt and these texts leave."""
        answer = min(request.sampling.limit, self.context_tokens // 4)
        words = text_tokens("".join([request.system, str(request.schema or ""), *texts]))
        return self.context_tokens - answer - words - _TEMPLATE_TOKENS


@dataclass(frozen=True, kw_only=True)
class Model(Budget):
    ask: Ask

    @classmethod
    def of(cls, ask: Ask, target: ResolvedModel | None, context_tokens: int) -> "Model":
        family = open_family(Path(target.folder)) if target else None
        device, backend = (target.device, target.backend) if target else ("", "")
        return cls(family, device, context_tokens or _GUESSED_CONTEXT, backend, ask=ask)

    async def whole_answer(self, request: Request) -> tuple[str, Done]:
        text, done = "", None
        async with aclosing(self.ask(request)) as events:
            async for event in events:
                if isinstance(event, Text) and not event.reasoning:
                    text += event.text
                elif isinstance(event, Done):
                    done = event
        assert done
        return text.strip(), done


def text_tokens(text: str) -> int:
    """A high estimate, which needs no tokenizer. Digits are often a token each."""
    return len(text.encode()) // 3 + sum(map(str.isdigit, text))
