"""A checkpoint's tokenizer and chat template, used so that whatever people type stays text."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from vlmchat.errors import InputError
from vlmchat.families.checkpoint import Checkpoint
from vlmchat.families.dialect import Dialect, Message
from vlmchat.families.tokenizer import load_tokenizer
from vlmchat.families.tool_formats import ToolFormat
from vlmchat.reasoning import KNOWN_MARKS, Marks
from vlmchat.request import Picture, Request, Turn

_BREAK = f"\ue000{secrets.token_hex(8)}\ue000"
"""Put inside a typed special token so that it no longer matches. A shielded tokenizer then drops it."""
_KEPT_ENCODINGS = 8
_HTML = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|su[bp]|table"
    "|tbody|t[dhr]|tfoot|thead|u|ul)>"
)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, indent: int | None = None, **options: Any) -> str:
    """As templates expect it. Jinja's own filter sorts keys and escapes HTML, and an escape would spoil `_BREAK`."""
    options["ensure_ascii"] = False
    return json.dumps(value, indent=indent, **options)


def _controls(tokenizer: Tokenizer) -> list[AddedToken]:
    """The tokens that steer a model. Some are not marked as special, such as `<think>`.

    Gemma 3 has tokens for HTML tags, which are words. In another vocabulary, `<s>` and `<img>` are no HTML.
    """
    added, html = tokenizer.get_added_tokens_decoder().values(), tokenizer.token_to_id("<table>") is not None
    return [
        token
        for token in added
        if token.special
        or (re.fullmatch(r"<.+>|\[.+\]", token.content) and not (html and _HTML.fullmatch(token.content)))
    ]


def shield(tokenizer: Tokenizer) -> None:
    """Make `tokenizer` read `ChatTemplate.literal`'s text: it finds special tokens, and then drops the breaks."""
    for token in _controls(tokenizer):
        if token.normalized:
            flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word", "special")}
            tokenizer.add_tokens([AddedToken(token.content, normalized=False, **flags)])
    own: Any = tokenizer.normalizer
    steps = [] if own is None else list(own) if hasattr(own, "__getitem__") else [own]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *steps])


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, template: str | None = None) -> None:
        """`template` stands in for the checkpoint's own."""
        self._checkpoint = checkpoint
        self._given_template = template
        self._dialects: dict[str, Dialect] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self._checkpoint, self.named_tokens.get("bos_token"))
        shield(tokenizer)
        return tokenizer

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        settings = self._checkpoint.json("special_tokens_map.json") | self._checkpoint.json("tokenizer_config.json")
        named = {name: value for name, value in settings.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @cached_property
    def _control_start(self) -> re.Pattern[str]:
        controls = "|".join(re.escape(token.content) for token in _controls(self.tokenizer))
        # Some tokenizers have thousands, so they are tried only where one can begin.
        firsts = re.escape("".join({token.content[0] for token in _controls(self.tokenizer)}))
        return re.compile(f"(?=[{firsts}])(?={controls})." if controls else "(?!)", re.DOTALL)

    @cached_property
    def reasoning_marks(self) -> Marks:
        return next((marks for marks in KNOWN_MARKS if self.tokenizer.token_to_id(marks.closing) is not None), Marks())

    @cached_property
    def _unspoken(self) -> frozenset[int]:
        """The special tokens that frame a chat. Any other is part of an answer, such as a Docling model's tags."""
        framing = list(self.named_tokens.values())
        with suppress(InputError):
            turns = Turn.of("user", "?", [Picture.of(1, 1, bytes(3))]), Turn.of("assistant", "!"), Turn.of("user", "?")
            framing.append(self.render(Request(turns, "."), "", self.literal))
        published = self._checkpoint.json("generation_config.json").get("eos_token_id")
        ids = [self._checkpoint.config.get(key) for key in ("image_token_id", "image_token_index")]
        ids += published if isinstance(published, list) else [published]
        text, marks = " ".join(framing), (self.reasoning_marks.opening, self.reasoning_marks.closing)
        return frozenset(
            index
            for index, token in self.tokenizer.get_added_tokens_decoder().items()
            if token.special and token.content not in marks and (token.content in text or index in ids)
        )

    def template_source(self) -> str | None:
        file = self._checkpoint.folder / "chat_template.jinja"
        source = self._given_template or (
            file.read_text(encoding="utf-8", errors="replace")
            if file.exists()
            else self._checkpoint.json("chat_template.json").get("chat_template")
            or self._checkpoint.json("processor_config.json").get("chat_template")
            or self._checkpoint.json("tokenizer_config.json").get("chat_template")
        )
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return source if isinstance(source, str) else None

    @cached_property
    def _template(self) -> Template:
        if (source := self.template_source()) is None:
            raise InputError(
                f"The model in {self._checkpoint.folder} has no chat template.", "Choose its instruction-tuned version."
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        sandbox.filters["tojson"] = _to_json
        try:
            # `generation` blocks only mark the answers for training.
            return sandbox.from_string(re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", source))
        except TemplateError as error:
            raise self._checkpoint.damaged("chat_template", error) from error

    def _apply(self, messages: Sequence[Message], **variables: object) -> str:
        usual = {"messages": messages, "add_generation_prompt": True, "enable_thinking": False}
        return self._template.render(usual | self.named_tokens | variables)

    def _dialect(self, placeholder: str) -> Dialect:
        return self._dialects.setdefault(placeholder, Dialect(self._apply, placeholder))

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """`None` for a model that was not taught one of the known formats."""
        found = self._dialect("").tool_format if self.template_source() else None
        return found if found and None not in map(self.tokenizer.token_to_id, found.tokens) else None

    def literal(self, text: str, mark: str = _BREAK) -> str:
        """`text`, changed so that `encode` finds no special token in it."""
        return self._control_start.sub(lambda first: first[0] + mark, text)

    def render(self, request: Request, placeholder: str, literal: Callable[[str], str]) -> str:
        """The conversation up to where the answer begins or goes on, with `placeholder` for each picture."""
        uses_tools = request.tools or any(turn.calls or turn.role == "tool" for turn in request.turns)
        try:
            text = self._dialect(placeholder).render(
                request, literal, native_tools=bool(uses_tools and self.tool_format)
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refuses this conversation: {error}.", "Start a new chat."
            ) from error
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Tokenizers refuse half a pair.

    def opens(self, text: str) -> bool:
        """Whether `text` already begins with the token that the tokenizer would put before it."""
        return text.startswith(self.named_tokens.get("bos_token", _BREAK))

    @cached_property
    def _encoded(self) -> Callable[..., Encoding]:
        """The prompts of a batch differ only by their pictures' layouts, of which there are few."""
        return lru_cache(_KEPT_ENCODINGS)(self.tokenizer.encode)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encoded(text, add_special_tokens=not self.opens(text)).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens that frame a chat."""
        text: str = self.tokenizer.decode(
            [each for each in ids if each not in self._unspoken], skip_special_tokens=False
        )
        return text
