"""A request as a generation, and its tokens as events: text, reasoning, tool calls, logprobs and stop rules."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vlmchat.backends import strips
from vlmchat.backends.runner import Runner
from vlmchat.backends.sampling import Logits
from vlmchat.engine import context
from vlmchat.engine.constraint import Constraints
from vlmchat.engine.detokenizer import Detokenizer
from vlmchat.engine.generation import Generation
from vlmchat.engine.legibility import small_print
from vlmchat.engine.stop_rules import ends_repeating, is_looping
from vlmchat.engine.tool_calls import ToolCallParser
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import (
    LOOPING,
    Done,
    Event,
    FinishReason,
    Logprobs,
    Notice,
    PictureCost,
    Progress,
    Text,
    TokenLogprob,
)
from vlmchat.families.spec import Floats
from vlmchat.reasoning import Splitter
from vlmchat.request import Priority, Request


class AnswerStream(Generation):
    def __init__(
        self,
        request: Request,
        runner: Runner,
        constraints: Constraints,
        send: Callable[[Event], None],
        priority: Priority = Priority.PERSON,
        cancelled: threading.Event | None = None,
    ) -> None:
        self.arrived = time.perf_counter()
        self._family = family = runner.family
        self._cut = strips.cut_for(request, family, runner.target.device, runner.context_tokens)
        self._request = request = self._cut.request
        self._send = send
        prompt, self.notices = context.fit(request, runner)
        """About the request. They are the caller's to send, since it may start a request more than once."""
        self.notices += self._cut.notices
        if request.detail == "auto":
            fresh = {slot.picture: slot for slot in prompt.slots if slot.picture in request.turns[-1].pictures}
            self.notices += small_print([*fresh.values()], runner)
        self.notices += map(Notice, family.notices(request, prompt))

        sampling, marks = family.settle(request.sampling, request.think), family.text.reasoning_marks
        if unknown := [token for token, _ in sampling.logit_bias if family.text.tokenizer.id_to_token(token) is None]:
            raise InputError(f"logit_bias names {unknown[0]}, which is no token of this model.", "Leave it out.")
        reasoning = family.text.decode(prompt.ids[-8:].tolist()).rstrip().endswith(marks.opening + marks.label)
        self._end_think: int | None = family.text.tokenizer.token_to_id(marks.closing)
        self._answer_tokens_left = sampling.limit
        room = runner.context_tokens - len(prompt)
        may_reason = request.think or reasoning or self._end_think is not None
        limit = room if sampling.max_tokens is None and may_reason else min(sampling.limit, room)
        self.schema, self._constraint = request.schema, None
        if request.tools or request.schema is not None:
            self._constraint = constraints.for_request(request, reasoning=reasoning)
        if request.schema is not None:
            sampling = replace(sampling, stop=())
        super().__init__(prompt, replace(sampling, max_tokens=limit), priority, cancelled)
        self._detokenizer = Detokenizer(family.text.decode)
        if request.continues:  # A token's blank depends on the one before.
            self._detokenizer.add(int(prompt.ids[-1]))
        self._splitter = Splitter(sampling.stop, reasoning, marks, continues=request.continues)
        self._calls = ToolCallParser(request, family)
        self.notices += self._calls.notices
        self._reasoning_tokens = 0
        self._sent: list[Text] = []
        self._pieces: list[str] = []
        """The text of each token."""
        self._finish_reason: FinishReason = "stop"
        self._forced: int | None = None
        self._scores: Floats | None = None
        self._chooses = False
        """False under a runtime with a loop of its own."""
        self._times: list[float] = []
        """When each token came, an end token too."""

    def report(self, event: Progress | Notice) -> None:
        self._send(event)

    def choose(self, logits: Logits) -> int:
        token = super().choose(logits) if self._forced is None else self._forced
        self._chooses, self._forced = True, None
        if self.sampling.logprobs is not None:
            self._scores = logits.values()
        return self._constraint.choose(token, logits, self.sampler) if self._constraint else token

    def add(self, token: int) -> bool:
        self._times.append(time.perf_counter())
        if token in self._family.end_tokens:
            return False
        has_room, was_reasoning = super().add(token), self._splitter.reasoning
        called = None if was_reasoning else self._calls.add(token)
        self._pieces.append(self._detokenizer.add(token) if called is None else self._family.text.decode([token]))
        texts = self._splitter.add(self._pieces[-1]) if called is None else []
        if was_reasoning or self._splitter.reasoning:
            self._reasoning_tokens += 1
        else:
            self._answer_tokens_left -= 1
            if self._scores is not None and called is None:
                self._send(Logprobs((self._logprob(token, self._scores),)))
        for event in called or ():
            self._send(event)
        self._send_text(texts)
        if self._splitter.stopped:
            return False
        if is_looping(self._pieces, structured=called is not None or (self.schema is not None and not was_reasoning)):
            if not (self._splitter.reasoning and self._chooses and self._end_think is not None):
                self._finish_reason = "loop"
                return False
            self._forced = self._end_think  # The reasoning is ended, and the model may still answer.
            self._pieces.clear()
        if not (has_room and self._answer_tokens_left):
            self._finish_reason = "length"
        return self._finish_reason == "stop"

    def _logprob(self, token: int, scores: Floats) -> TokenLogprob:
        scores = scores - scores.max()
        scores -= np.log(np.exp(scores).sum())
        count, decode = self.sampling.logprobs or 0, self._family.text.decode
        best = np.argpartition(-scores, count)[:count].tolist() if count else []
        top = sorted(((decode([each]), float(scores[each])) for each in best), key=lambda each: -each[1])
        return TokenLogprob(self._pieces[-1], float(scores[token]), tuple(top))

    def _send_text(self, texts: list[Text]) -> None:
        self._sent += texts
        for text in texts:
            self._send(text)

    def end(self, error: Exception | None = None) -> None:
        if error is None and not self.cancelled.is_set():
            try:
                self._finish()
            except VlmchatError as raised:
                error = raised
        super().end(error)

    def _finish(self) -> None:
        if self._constraint:
            self._constraint.check()
            for notice in self._constraint.notices:
                self._send(notice)
        self._send_text(self._splitter.add(self._detokenizer.rest(), last=True))
        for event in self._calls.finish():
            self._send(event)
        if self._finish_reason == "loop" or (self._finish_reason == "length" and ends_repeating(self._pieces)):
            self._send(LOOPING)
        if self._request.think and not any(text.reasoning for text in self._sent):
            self._send(Notice("Reasoning was asked for, but this model gave none."))
        prompt, times = self.prompt, self._times or [time.perf_counter()]
        # A beam search gives all its tokens at its end.
        decode_s = times[-1] - (times[0] if self.sampling.beams == 1 else self.arrived)
        layouts = [slot.layout for slot in prompt.slots]
        costs = [PictureCost(each.width, each.height, each.tiles, each.tokens) for each in layouts]
        answer = "".join(text.text for text in self._sent if not text.reasoning)
        boxes, notices = self._cut.boxes(self._family.boxes(answer, prompt))
        for notice in notices:
            self._send(notice)
        done = Done(
            finish_reason=self._finish_reason,
            prompt_tokens=len(prompt),
            cached_tokens=self.cached_tokens,
            completion_tokens=len(self.tokens),
            first_token_s=times[0] - self.arrived,
            tokens_per_s=(len(times) - 1) / decode_s if decode_s else 0.0,
            pictures=self._cut.costs(costs),
            boxes=boxes,
            reasoning_tokens=self._reasoning_tokens,
        )
        self._send(done)
