"""Constrained decoding, which keeps an answer within a JSON Schema or tool calls. llguidance is imported late."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlmchat.backends.sampling import Logits, Sampler
from vlmchat.engine.digits import MOST_DIGITS, is_longest
from vlmchat.errors import VlmchatError
from vlmchat.events import Notice
from vlmchat.families.base import Family
from vlmchat.request import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_IN_NUMBER, _AFTER_NUMBER = b"0123456789.eE+-", b",]}\n"
_RAN_ON = Notice(
    f"A number was ended at {MOST_DIGITS} digits, and is probably wrong. Ask for a longer one as a string."
)


class Constraint:
    """The grammar of one answer. Reasoning that precedes the answer is left free."""

    def __init__(
        self, matcher: "LLMatcher", vocabulary: "LLTokenizer", family: Family, reasoning: bool, think: bool
    ) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self.notices: list[Notice] = []
        self._number = b""
        """The end of the answer, as far as it may be a number."""
        self._known = family.text.tokenizer.get_vocab_size()
        """Models have more logits than tokens."""
        self._logits = 0
        self._ends = family.end_tokens
        marks = family.text.reasoning_marks
        self._end_think = family.text.tokenizer.token_to_id(marks.closing)
        self._reasoning = reasoning and self._end_think is not None
        self._think = family.text.tokenizer.token_to_id(marks.opening) if think and not reasoning else None

    def choose(self, token: int, logits: Logits, sampler: Sampler) -> int:
        """`token`, which was drawn freely, if the grammar allows it. Trying one is far cheaper than masking all."""
        think, self._think = self._think, None
        if self._reasoning or token == think:
            self._reasoning = token != self._end_think
            return token
        if self._matcher.is_stopped():
            return min(self._ends)
        closers = self._closers() if is_longest(self._number.decode()) else []
        if closers or token >= self._known or not self._matcher.try_consume_tokens([token]):
            if not len(allowed := closers or self._allowed()):
                return min(self._ends)
            if token not in closers:
                self._logits = self._logits or len(logits.values())
                mask = np.zeros(max(self._logits, self._vocabulary.vocab_size), bool)
                mask[allowed] = True
                token = logits.sample(sampler, mask[: self._logits])
                self.notices = [_RAN_ON] if closers else self.notices
            self._matcher.consume_token(token)
        text = self._number[-4 * MOST_DIGITS :] + self._vocabulary.decode_bytes([token])
        self._number = text[len(text.rstrip(_IN_NUMBER)) :]
        return token

    def _allowed(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8))

    def _closers(self) -> list[int]:
        """The tokens that end a number here. None where it may not end yet, or where the digits are part of a text."""
        closers = []
        for token in self._allowed().tolist():
            first = self._vocabulary.decode_bytes([token])[:1]
            if token in self._ends or first in _AFTER_NUMBER:
                closers.append(token)
            elif first not in _IN_NUMBER:
                return []
        return closers

    def check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().strip().splitlines()[0]
            raise VlmchatError(f"The schema could not be followed: {problem}.", "Simplify the schema.")


class Constraints:
    """Makes the constraints for one model. It indexes the vocabulary once."""

    def __init__(self, family: Family) -> None:
        self._family = family

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(
            self._family.text.tokenizer.to_str(),
            eos_token=sorted(self._family.end_tokens),
            slices=LLTokenizer.json_slices(),
        )

    def of(self, schema: dict[str, Any], *, reasoning: bool, think: bool) -> Constraint:
        from vlmchat.engine.grammar import grammar

        return self._following(grammar(schema)[0], reasoning, think)

    def for_request(self, request: Request, *, reasoning: bool) -> Constraint | None:
        if request.tools:
            from vlmchat.engine.tool_grammar import tool_grammar

            if grammar := tool_grammar(request, self._family):
                return self._following(grammar, reasoning, request.think)
        return None if request.schema is None else self.of(request.schema, reasoning=reasoning, think=request.think)

    def _following(self, grammar: str, reasoning: bool, think: bool) -> Constraint:
        from llguidance import LLMatcher

        try:
            vocabulary = self._vocabulary
        except ValueError as error:
            raise VlmchatError(
                f"This model's tokenizer cannot be used with a schema: {error}.", "Choose another model."
            ) from error
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        constraint = Constraint(matcher, vocabulary, self._family, reasoning, think)
        constraint.check()
        return constraint
