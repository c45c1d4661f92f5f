"""A chat that outgrows the context loses whole old turns, a quarter of the context at a time, and says so."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import tiny_folder
from tests.tools.templates import write_design
from vlmchat.backends.runner import Runner
from vlmchat.engine import context
from vlmchat.errors import InputError
from vlmchat.families import open_family
from vlmchat.request import Picture, Request, ResolvedModel, Sampling, Tool, Turn

RED, BLUE = (Picture.of(8, 8, colour * 64) for colour in (b"\xff\0\0", b"\0\0\xff"))


@cache
def family():
    return open_family(tiny_folder("smolvlm"))


class Idle(Runner):
    generate = None

    def __init__(self, context_tokens):
        super().__init__(family(), ResolvedModel("m", "/m", "0", "idle", "cpu", "full"))
        self.context_tokens = context_tokens


texts = st.text("abc ", max_size=30)
questions = st.builds(Turn.of, st.just("user"), texts, st.lists(st.sampled_from([RED, BLUE]), max_size=2).map(tuple))
exchanges = st.tuples(questions, st.builds(Turn.of, st.just("assistant"), texts))


@given(st.lists(exchanges, max_size=6), questions, st.integers(120, 500), st.integers(1, 200))
def test_an_ending_is_kept_that_fits_and_is_not_much_shorter_than_the_longest(earlier, last, limit, max_tokens):
    turns = (*(turn for exchange in earlier for turn in exchange), last)
    runner, sampling = Idle(limit), Sampling(max_tokens)
    endings = {start: runner.prompt(Request(turns[start:], "Be brief.")) for start in range(0, len(turns), 2)}
    room = limit - min(max_tokens, limit // 4)
    longest = next((start for start, prompt in endings.items() if len(prompt) <= room), len(turns) - 1)

    prompt, notices = context.fit(Request(turns, "Be brief.", sampling=sampling), runner)

    (start,) = (start for start, ending in endings.items() if ending.keys.tolist() == prompt.keys.tolist())
    assert start == longest or (0 < longest < start and len(prompt) >= room // 2)
    assert len(prompt) < limit and bool(prompt.slots) == bool(endings[longest].slots)
    assert [f"the first {start} turns" in notice.text for notice in notices] == [True] * (start > 0)


def test_optional_tools_give_way_before_the_latest_picture_does(tmp_path):
    runner = Idle(0)
    runner.family = open_family(write_design("json", tmp_path))
    turns = Turn.of("user", "a", (RED,)), Turn.of("assistant", "b"), Turn.of("user", "c")
    request = Request(turns, tools=(Tool("t", "abc " * 100, {"type": "object"}),), sampling=Sampling(1))
    whole, bare = (len(runner.prompt(each)) for each in (request, replace(request, tools=())))
    for limit, fitted in [(whole + 1, whole), (whole, bare), (bare + 1, bare)]:
        runner.context_tokens = limit
        prompt, notices = context.fit(request, runner)
        assert len(prompt) == fitted and ["not shown the tools" in each.text for each in notices] == [True] * (
            fitted == bare
        )
    runner.context_tokens = whole
    prompt, (notice,) = context.fit(replace(request, tool_choice="required"), runner)
    assert len(prompt) > bare and "with 1 picture" in notice.text


def test_a_full_chat_seldom_gets_a_new_beginning_to_prefill():
    turns, notices = [], []
    for number in range(80):
        turns.append(Turn.of("user", f"a {number}"))
        prompt, said = context.fit(Request(tuple(turns), sampling=Sampling(20)), Idle(400))
        notices += said
        turns.append(Turn.of("assistant", "b"))
    outgrown = len(Idle(0).prompt(Request(tuple(turns[:-1])))) - 380
    assert len(notices) > 40 and len(set(notices)) <= outgrown // 100 + 1 and 260 < len(prompt) <= 380


def test_the_notice_counts_the_pictures_that_are_left_out():
    turns = (Turn.of("user", "x" * 60, (RED, BLUE)), Turn.of("assistant", "y"), Turn.of("user", "And now?"))
    prompt, (notice,) = context.fit(Request(turns), Idle(100))
    assert not prompt.slots and "with 2 pictures" in notice.text and "100 tokens" in notice.text


@pytest.mark.parametrize(
    ("turn", "hint"), [(Turn.of("user", "x" * 200), "less text"), (Turn.of("user", "?", (RED,) * 8), "--detail low")]
)
def test_a_message_that_is_too_big_gives_the_need_and_the_limit(turn, hint):
    need = len(Idle(100).prompt(Request((turn,))))
    with pytest.raises(InputError, match=f"needs {need} tokens.* holds 100.*{hint}"):
        context.fit(Request((Turn.of("user", "a"), Turn.of("assistant", "b"), turn)), Idle(100))


def test_a_model_without_history_gets_the_last_question_and_the_latest_picture(monkeypatch):
    monkeypatch.setattr(family(), "keeps_history", False)
    turns = (
        Turn.of("user", "a", (RED,)),
        Turn.of("user", "b", (BLUE,)),
        Turn.of("assistant", "c"),
        Turn.of("user", "d"),
    )
    prompt, (notice,) = context.fit(Request(turns), Idle(500))
    assert prompt.keys.tolist() == Idle(500).prompt(Request((Turn.of("user", "d", (BLUE,)),))).keys.tolist()
    assert "no history" in notice.text


def test_undecodable_bytes_in_a_question_do_not_fail_the_tokenizer():
    prompt, _ = context.fit(Request((Turn.of("user", "caf\udce9"),)), Idle(500))
    assert "caf\ufffd" in family().text.decode(prompt.ids)


def test_a_model_without_a_chat_template_does_not_take_a_begun_answer_for_a_question(monkeypatch):
    monkeypatch.setattr(type(family()), "wiring", "cross")
    with pytest.raises(InputError, match="cannot go on"):
        context.fit(Request((Turn.of("user", "?", (RED,)), Turn.of("assistant", "It"))), Idle(1000))
