"""Whatever else the scheduler has to do, a request gets the tokens that it would get alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.fake import BROKEN, END_OF_MESSAGE, PICTURES, POISON, FakeRunner, FakeState, prompt_of
from vlmchat.backends.runner import Chunk
from vlmchat.backends.sampling import Sampler
from vlmchat.engine.generation import Generation
from vlmchat.engine.loop import EngineLoop
from vlmchat.engine.speculation import PromptLookup
from vlmchat.request import Priority, Sampling

RED, BLUE = PICTURES[:2]


def asking(parts, tokens=3, priority=Priority.PERSON, **sampling):
    return Generation(prompt_of(parts), Sampling(tokens, **sampling), priority)


def alone(generation):
    """With no scheduler: each token from the whole text, in a new state."""
    runner, prompt = FakeRunner(step_tiles=3), generation.prompt
    features = {slot: runner.join(slot, runner.encode(runner.preprocess(slot))) for slot in prompt.slots}
    sampler = Sampler(generation.sampling, prompt)
    for _ in range(generation.sampling.limit):
        tokens, state = [*np.maximum(prompt.keys, 0).tolist(), *sampler.tokens], runner.new_state()
        state.reserve(len(tokens))
        sampler.accept(runner.step([Chunk(state, prompt, tokens, 1, features)])[0][0].sample(sampler))
    return sampler.tokens


runners = st.builds(
    FakeRunner,
    max_sequences=st.integers(1, 4),
    step_tokens=st.integers(1, 12),
    step_tiles=st.integers(1, 4),
    idle_states=st.integers(0, 3),
    feature_cache_bytes=st.sampled_from([0, 1000]),
    capacity=st.sampled_from([100, 130, 10**6]),
    recurrent=st.booleans(),
    forks=st.booleans(),
    drafts=st.sampled_from([0, 3]),
    failing_steps=st.sets(st.integers(1, 40), max_size=3),
)
parts = st.lists(st.sampled_from([0, 1, 2, END_OF_MESSAGE, RED, BLUE]), min_size=1, max_size=4)
samplings = st.builds(
    Sampling,
    st.integers(0, 24),
    st.sampled_from([0, 0.7]),
    seed=st.integers(0, 1),
    repetition_penalty=st.sampled_from([None, 1.2]),
    frequency_penalty=st.sampled_from([None, 0.05]),
)
joins = st.tuples(
    st.just("join"),
    st.integers(0, 9),  # the earlier request whose prompt and answer this one goes on from, if there is such a one
    st.one_of(parts, parts, parts.map(lambda each: [*each, POISON]), parts.map(lambda each: [BROKEN, *each])),
    samplings,
    st.sampled_from(Priority),
)
actions = st.lists(joins | joins | st.tuples(st.sampled_from(["step", "cancel"]), st.integers(0, 9)), max_size=16)


@settings(max_examples=300)
@given(runners, actions)
def test_any_order_of_joins_cancels_and_failures_gives_each_its_own_tokens_and_leaks_no_state(runner, actions):
    loop, requests = EngineLoop(runner), []
    for action, number, *rest in actions:
        if action == "join":
            words, sampling, priority = rest
            if number < len(requests) and len(requests[number][1].prompt) + len(requests[number][1].tokens) < 45:
                words = [*requests[number][0], *requests[number][1].tokens, *words]
            requests.append((words, Generation(prompt_of(words), sampling, priority)))
            loop.add(requests[-1][1])
        elif action == "cancel" and number < len(requests):
            requests[number][1].cancelled.set()
        for _ in range(number * (action == "step")):
            loop.step()
    for _ in range(5000):
        loop.step()
        if not loop.busy:
            break
    for words, generation in requests:
        assert generation.ended
        if POISON in words or BROKEN in words:
            assert not generation.tokens and (generation.cancelled.is_set() or isinstance(generation.error, ValueError))
        else:
            assert generation.error is None
            length = len(generation.tokens) if generation.cancelled.is_set() else None
            assert generation.tokens == alone(generation)[:length]
    assert len(runner.states) <= runner.idle_states
    loop.close()
    assert not runner.states


@pytest.mark.parametrize("long", [asking([1], tokens=500), asking([1, 2] * 200), asking([RED, BLUE] * 9)])
def test_a_short_request_starts_in_the_step_after_it_arrives(long, monkeypatch):
    monkeypatch.setattr("vlmchat.engine.scheduler._DECODE_SHARE", 0)
    loop, short = EngineLoop(FakeRunner()), asking([2, 0, 1])
    loop.add(long)
    loop.step()
    loop.add(short)
    loop.step()
    assert len(short.tokens) == 1 and not long.ended


def test_a_running_answer_gets_a_token_in_each_step_of_a_long_prefill():
    loop, running = EngineLoop(FakeRunner()), asking([1], tokens=10**5)
    loop.add(running)
    loop.step()
    loop.run(asking([2] * 80, tokens=1))
    assert len(running.tokens) == len(loop.runner.steps) and loop.runner.steps.count([1, 8]) == 10


def test_a_person_goes_before_rows_which_then_go_on_where_they_were():
    loop, rows = EngineLoop(FakeRunner()), [asking([1, token], 9, Priority.BATCH) for token in range(3)]
    for row in rows:
        loop.add(row)
    loop.step()
    loop.run(asking([2, 2], tokens=2))
    loop.step()
    assert loop.runner.steps == [[2, 2, 2], [2], [1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("priority", "prompts", "starting"),
    [(Priority.BATCH, [2], 0), (Priority.BATCH, [2, 2], 2), (Priority.BATCH, [8], 1), (Priority.PERSON, [2], 1)],
)
def test_only_a_few_short_rows_among_many_answers_wait_for_more(priority, prompts, starting, monkeypatch):
    monkeypatch.setattr("vlmchat.engine.scheduler._DECODE_SHARE", 0)
    loop, late = EngineLoop(FakeRunner(max_sequences=8)), [asking([2] * count, 3, priority) for count in prompts]
    for arrivals in [asking([1], 9, priority) for _ in range(5)], late:
        for each in arrivals:
            loop.add(each)
        loop.step()
    assert sum(len(each.tokens) for each in late) == starting
    while loop.busy:
        loop.step()
    assert [each.tokens for each in late] == [alone(each) for each in late]


@pytest.mark.parametrize("forks", [False, True])
def test_several_conversations_stay_cached_and_each_row_of_a_batch_says_how_much(forks):
    loop, chats = EngineLoop(FakeRunner(forks=forks)), [[0, RED, 1], [0, BLUE, 1], [0, 2, 2, 2, 2]]
    firsts = [loop.run(asking(chat)) for chat in chats]
    follow_ups = [asking([*chat, *first.tokens, 1]) for chat, first in zip(chats, firsts, strict=True)]
    loop.run(*follow_ups, new := asking([1, 1]))
    assert [each.cached_tokens for each in (*follow_ups, new)] == [len(each.prompt) + 2 for each in firsts] + [0]
    assert loop.runner.encoded == 6


def test_a_batch_does_not_push_a_persons_chat_out():
    loop = EngineLoop(FakeRunner(idle_states=2))
    loop.run(asking([0, RED, 1]))
    loop.run(*(asking([1] * length + [2], priority=Priority.BATCH) for length in range(1, 9)))
    assert loop.run(asking([0, RED, 1])).cached_tokens == 7


def test_recurrent_layers_go_on_from_the_end_of_the_last_message_or_picture():
    loop, question = EngineLoop(FakeRunner(recurrent=True)), [0, RED, 1, 1, END_OF_MESSAGE]
    loop.run(asking([*question, 2, 2]))
    assert loop.run(asking([*question, 0, 1])).cached_tokens == 10
    assert loop.run(asking([0, RED, 2, END_OF_MESSAGE, 2])).cached_tokens == 7


def test_a_request_that_memory_cannot_hold_fails_alone():
    loop, huge, small = EngineLoop(FakeRunner(capacity=20)), asking([1] * 30), asking([2])
    with pytest.raises(MemoryError):
        loop.run(small, huge)
    assert small.tokens == alone(small)


@pytest.mark.parametrize("method", ["reserve", "trim", "snapshot", "close"])
def test_a_state_that_raises_at_any_call_costs_at_most_its_own_request(method, monkeypatch):
    chats = [[0, RED, 1, END_OF_MESSAGE], [2] * 9]
    chats += [[*chat, 1] for chat in chats]
    expected, real = [alone(asking(chat, 12, temperature=0)) for chat in chats], getattr(FakeState, method)

    def failing(state, *arguments):
        result = real(state, *arguments)
        if next(calls) == fatal:
            raise MemoryError
        return result

    monkeypatch.setattr(FakeState, method, failing)
    for fatal in itertools.count():
        calls, requests = itertools.count(), [asking(chat, 12, temperature=0) for chat in chats]
        loop = EngineLoop(FakeRunner(recurrent=True, drafts=3, forks=False, max_sequences=2, idle_states=2))
        for request in requests:
            loop.add(request)
        while loop.busy:
            loop.step()
        loop.close()
        assert [type(each.error) for each in requests if each.error] in ([], [MemoryError])
        assert all(each.error or each.tokens == tokens for each, tokens in zip(requests, expected, strict=True))
        assert all(each.ended for each in requests) and not loop.runner.states
        if next(calls) <= fatal:
            break
    assert fatal > 2


def test_a_draft_grows_with_its_match_and_stops_before_a_picture():
    said = [1, 2, 3, 4, 5, 6, 7, 8, -5, -5, 9]
    drafts = [PromptLookup().draft(said + tail, 9) for tail in ([2, 3], [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4, 5, 6])]
    assert drafts == [[], [4], [5, 6], [7, 8]]
