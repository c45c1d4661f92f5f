"""The service with a real worker: queueing, cancelling, thinking ahead, and repairs."""

import asyncio
import os
import signal
from contextlib import aclosing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.drawing import as_picture, sign
from tests.scripted.fixtures import is_alive, wait_until
from tests.tiny import write_tiny
from vlmchat.chat.reply import Reply
from vlmchat.chat.service import ChatService
from vlmchat.errors import InputError, VlmchatError
from vlmchat.events import LOOPING, Progress, Text
from vlmchat.models import download, engines
from vlmchat.provision.failed import FailedBackends
from vlmchat.request import ModelOptions, Request, Sampling, Turn
from vlmchat.worker import client, protocol

PICTURE = as_picture(sign("CAT", (64, 48)), "cat.png")


def question(text, *pictures, **fields):
    return Request((Turn.of("user", text, pictures),), **fields)


async def gather(events):
    reply = Reply()
    async for event in events:
        reply.add(event)
    return reply


async def until(events, wanted):
    async for event in events:
        if wanted(event):
            return event
    raise AssertionError("the event never came")


def is_queued(event):
    return isinstance(event, Progress) and event.stage == "queue"


def asked(scripted):
    return [entry["turns"][-1][1] for entry in scripted.seen()]


@pytest.fixture
async def service(scripted_unbuilt):
    async with ChatService() as service:
        yield service


async def test_many_first_questions_share_one_build_in_a_worker_of_its_own(scripted_unbuilt, service):
    script = scripted_unbuilt
    await service.prefill(script.choice, question("", PICTURE))
    assert not script.seen("build")
    replies = await asyncio.gather(*(gather(service.answer(script.choice, question(f"Q{n}"))) for n in range(4)))
    assert [reply.text for reply in replies] == [f"You asked about 0 pictures: Q{n}" for n in range(4)]
    (build,), (load,) = script.seen("build"), script.seen("load")
    assert build["pid"] != load["pid"]
    assert "scripted build output" in engines.build_log(await service.target(script.choice)).read_text()


async def test_questions_that_come_together_share_a_look_at_the_files(scripted, service, monkeypatch):
    monkeypatch.setattr(download, "pull", pull := Mock(wraps=download.pull))
    await asyncio.gather(*(gather(service.answer(scripted.choice, question(f"Q{n}"))) for n in range(12)))
    assert (together := pull.call_count) < 6
    await gather(service.answer(scripted.choice, question("later")))
    assert pull.call_count == together + 1


async def test_stop_rules_and_figures(scripted, service):
    async def answer(text, **fields):
        scripted.set(answer=text)
        return await gather(service.answer(scripted.choice, question("?", PICTURE, **fields)))

    whole = await answer(" 猫😀 STOP more")
    assert (whole.text, whole.done.finish_reason, whole.warning) == ("猫😀 STOP more", "stop", "")
    assert whole.done.pictures == (await service.cost(scripted.choice, PICTURE, "auto"),)
    stopped = await answer("one STOP more", sampling=Sampling(stop=("ST", "more")))
    assert (stopped.text, stopped.done.finish_reason) == ("one ", "stop")
    assert whole.ready.load_s > 0 == stopped.ready.load_s
    assert whole.done.cached_tokens == 0 < stopped.done.cached_tokens
    cut = await answer("xyzxyz", sampling=Sampling(max_tokens=4))
    assert (cut.text, cut.done.finish_reason, cut.done.completion_tokens) == ("xyzx", "length", 4)
    assert "--max-tokens" in cut.warning
    assert "empty" in (await answer("")).warning
    thought = await answer("<think>Hm.</think> A cat.", think=True)
    assert (thought.reasoning, thought.text, thought.notices) == ("Hm.", "A cat.", [])
    assert "gave none" in (await answer("A cat.", think=True)).notices[0]


async def test_an_answer_ends_where_the_context_does_and_a_refusal_costs_only_itself(scripted, service):
    scripted.set(context_tokens=60, answer="x" * 100)
    with pytest.raises(InputError, match="holds 60"):
        await gather(service.answer(scripted.choice, question("y" * 100)))
    reply = await gather(service.answer(scripted.choice, question("?")))
    assert reply.done.prompt_tokens + reply.done.completion_tokens == 60 and "context" in reply.warning


async def test_small_print_is_mentioned_once_and_only_for_a_reduced_document(scripted, service):
    page = replace(as_picture(sign("A", (600, 800)), "page.png"), document=True)

    async def notices(request):
        return (await gather(service.answer(scripted.choice, request))).notices

    (notice,) = await notices(question("?", page))
    assert "Small print may be lost" in notice and "page.png" in notice and "600x800" in notice
    assert not await notices(question("?", page, detail="high"))
    assert not await notices(question("?", replace(page, document=False), replace(PICTURE, document=True)))
    assert not await notices(
        Request((Turn.of("user", "?", (page,)), Turn.of("assistant", "A"), Turn.of("user", "More?")))
    )
    again = Turn.of("user", "?", (page,)), Turn.of("assistant", "A"), Turn.of("user", "And?", (page,))
    assert await notices(Request(again)) == [notice]


async def test_an_answer_that_loops_is_pointed_out_once(scripted, service):
    request = question("?", sampling=Sampling(400))
    scripted.set(answer="It shows " + "a space station and " * 200)
    reply = await gather(service.answer(scripted.choice, request))
    assert reply.notices == [LOOPING.text] and reply.done.finish_reason == "loop"
    scripted.set(answer="".join(f"| {number} | rope | {number * 37 % 101} |\n" for number in range(200)))
    reply = await gather(service.answer(scripted.choice, request))
    assert not reply.notices and "Raise --max-tokens" in reply.warning


async def test_cancelling_stops_the_model_and_touches_no_other_request(scripted, service):
    scripted.set(hold=3)
    async with ChatService() as other:
        running = service.answer(scripted.choice, question("first"))
        await until(running, lambda event: isinstance(event, Text))
        dropped, kept = (other.answer(scripted.choice, question(text)) for text in ("dropped", "kept"))
        await until(dropped, is_queued)
        assert (await until(kept, is_queued)).label == "Waiting for 2 other requests"
        await dropped.aclose()
        await scripted.until("held")
        await running.aclose()
        assert (await scripted.until("ended"))["tokens"] == 3
        scripted.set(hold=None)
        assert (await gather(kept)).text.endswith("kept")
    assert asked(scripted) == ["first", "kept"]


async def test_a_host_that_goes_without_a_word_stops_the_model(scripted, service):
    await gather(service.load(scripted.choice))  # It keeps the worker, whose end would stop the model too.
    scripted.set(hold=3)
    async with ChatService() as other:
        running = other.answer(scripted.choice, question("?"))
        await until(running, lambda event: isinstance(event, Text))
        await scripted.until("held")
    assert (await scripted.until("ended"))["tokens"] == 3
    await running.aclose()


async def test_rows_run_together_and_a_person_goes_before_them(scripted, service):
    scripted.set(batch_size=4, hold=1)
    first = service.answer(scripted.choice, question("first"))
    await until(first, lambda event: isinstance(event, Text))
    rows = [service.answer(scripted.choice, question("row" + "!" * n), background=True) for n in range(4)]
    rows = [asyncio.create_task(gather(row)) for row in rows]
    await requests_held(5)
    person = service.answer(scripted.choice, question("person"))
    await until(person, lambda event: isinstance(event, Text))
    scripted.set(hold=None)
    assert [reply.text.split()[-1] for reply in await asyncio.gather(*rows)] == ["row" + "!" * n for n in range(4)]
    await asyncio.gather(gather(first), gather(person))
    assert asked(scripted)[:2] == ["first", "person"]
    assert [entry["count"] for entry in scripted.seen("together")] == [2, 4]


async def test_rows_that_wait_together_are_each_answered_by_their_own_model(scripted, service, tmp_path):
    other = ModelOptions(str(write_tiny("smolvlm", tmp_path / "other")))
    await gather(service.build(other))
    scripted.set(batch_size=4, hold=1)
    first = service.answer(scripted.choice, question("first"))
    await until(first, lambda event: isinstance(event, Text))
    choices, rows = [scripted.choice, other, scripted.choice], []
    for count, choice in enumerate(choices, 2):
        rows.append(asyncio.create_task(gather(service.answer(choice, question("row"), background=True))))
        await requests_held(count)
    scripted.set(hold=None)
    await gather(first)
    assert [reply.ready.model for reply in await asyncio.gather(*rows)] == [choice.model for choice in choices]
    assert [entry["count"] for entry in scripted.seen("together")] == [2]


async def requests_held(count):
    async with aclosing(await client.running("cpu")) as connection:
        while (await connection.status()).requests < count:
            await asyncio.sleep(0.01)


async def test_a_row_that_has_shown_nothing_gives_way_and_is_still_answered(scripted, service):
    scripted.set(hold="prefill")
    row = asyncio.create_task(gather(service.answer(scripted.choice, question("row"), background=True)))
    await scripted.until("held")
    person = asyncio.create_task(gather(service.answer(scripted.choice, question("person"))))
    await scripted.until("generate", 2)
    scripted.set(hold=None)
    assert (await row).text == "You asked about 0 pictures: row" and (await person).text.endswith("person")
    assert asked(scripted) == ["row", "person"]


async def test_thinking_ahead_gives_way_to_the_question_which_finds_its_work_done(scripted, service):
    scripted.set(hold="prefill")
    ahead = asyncio.create_task(service.prefill(scripted.choice, question("", PICTURE)))
    await scripted.until("held")
    answering = asyncio.create_task(gather(service.answer(scripted.choice, question("What?", PICTURE))))
    await ahead
    scripted.set(hold=None)
    done = (await answering).done
    assert done.cached_tokens > done.pictures[0].tokens


async def test_a_follow_up_sends_only_new_pixels_and_the_model_still_gets_all(scripted, service, monkeypatch):
    sent, encode = [], protocol.encode

    def counting(request_id, message):
        header, *blobs = encode(request_id, message)
        sent.extend(map(len, blobs))
        return [header, *blobs]

    monkeypatch.setattr(protocol, "encode", counting)
    dog = as_picture(sign("DOG", (48, 64)))
    for pictures, new in [([PICTURE], 1), ([dog, PICTURE], 1), ([PICTURE, dog], 0), ([dog], 0), ([PICTURE, dog], 1)]:
        sent.clear()
        await gather(service.load(scripted.choice))
        await gather(service.answer(scripted.choice, question("?", *pictures)))
        assert sum(sent) == new * len(dog.rgb)
        assert [sha256 for *_, sha256 in scripted.seen()[-1]["pictures"]] == [each.sha256 for each in pictures]


async def test_another_or_a_changed_model_takes_the_place_of_the_idle_one(scripted, service, tmp_path):
    other = ModelOptions(str(write_tiny("smolvlm", tmp_path / "other")))
    await gather(service.load(scripted.choice))
    await gather(service.load(other))
    with (tmp_path / "other/config.json").open("a") as file:
        file.write("\n")
    await gather(service.load(other))
    assert [entry["model"] for entry in scripted.seen("close")] == [scripted.choice.model, other.model]
    assert [entry["model"] for entry in scripted.seen("build")] == [other.model] * 2
    assert len({entry["pid"] for entry in scripted.seen("load")}) == 1


async def test_after_each_kind_of_failure_the_next_question_works(scripted, service):
    for kind, told in [
        ("bug", r"back end failed: ZeroDivisionError.*worker-cpu\.log"),
        ("memory", "out of memory.*smaller model"),
        ("crash", "(?s)exit status 7.*last words in generate"),
    ]:
        scripted.set(fail={"generate": kind})
        with pytest.raises(VlmchatError, match=told):
            await gather(service.answer(scripted.choice, question("?")))
    scripted.set(fail={}, hold=1)
    answering = asyncio.create_task(gather(service.answer(scripted.choice, question("?"))))
    os.kill((await scripted.until("held"))["pid"], signal.SIGKILL)
    with pytest.raises(VlmchatError, match=r"exit status 137 \(SIGKILL\).*memory"):
        await answering
    scripted.set(hold=None)
    assert (await gather(service.answer(scripted.choice, question("again")))).text.endswith("again")


@pytest.mark.parametrize("unnoticed", [False, True], ids=["under a warm worker", "only the runtime notices"])
async def test_a_damaged_engine_is_built_again(scripted, service, unnoticed):
    if not unnoticed:
        await gather(service.load(scripted.choice))
    part = engines.installed()[0].folder / "part1"
    before = part.stat()
    part.write_text("wrong")
    if unnoticed:
        os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    reply = await gather(service.answer(scripted.choice, question("?")))
    assert reply.done and "damaged" in reply.notices[0] and part.read_text() == "whole"


async def test_a_damaged_model_file_is_named_and_fetched_again(scripted, service, hub, home):
    hub.publish("acme/tiny", scripted.folder)
    await asyncio.to_thread(download.pull, "acme/tiny", lambda event: None)
    (file,) = home.glob("models/*/*/tokenizer.json")
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    reply = await gather(service.answer(ModelOptions("acme/tiny"), question("?")))
    assert reply.done and "tokenizer.json" in reply.notices[0]


async def test_a_cancelled_build_ends_its_worker_and_leaves_no_engine(scripted_unbuilt, service):
    scripted_unbuilt.set(hold="build")
    building = asyncio.create_task(gather(service.build(scripted_unbuilt.choice)))
    pid = (await scripted_unbuilt.until("held"))["pid"]
    building.cancel()
    await asyncio.to_thread(wait_until, lambda: not is_alive(pid))
    assert engines.installed() == []


async def test_auto_moves_on_from_a_failing_back_end_and_a_named_one_does_not(scripted, service, monkeypatch):
    monkeypatch.setenv("VLMCHAT_BACKENDS", "tests.scripted,onnx")
    scripted.set(fail={"load": "error"})
    with pytest.raises(VlmchatError, match="scripted load failed"):
        await gather(service.load(replace(scripted.choice, backend="scripted")))
    reply = await gather(service.answer(scripted.choice, question("?", sampling=Sampling(3))))
    assert (reply.ready.backend, reply.done.completion_tokens) == ("onnx", 3)
    assert "scripted back end is passed over: The scripted load failed" in reply.notices[0]


async def test_a_failed_check_takes_a_warm_back_end_from_auto_but_not_from_those_who_name_it(scripted, service):
    named = replace(scripted.choice, backend="scripted")
    await gather(service.load(scripted.choice))
    target = await service.target(scripted.choice)
    FailedBackends().record(target, "It failed its check.")
    async with ChatService() as newcomer:
        for each in (newcomer, service):
            with pytest.raises(InputError, match="failed its check"):
                await gather(each.answer(scripted.choice, question("?")))
    assert not scripted.seen() and (await gather(service.load(named))).ready
    FailedBackends().forget(target)
    assert (await gather(service.answer(scripted.choice, question("?")))).done


async def test_an_engine_that_is_built_again_takes_the_place_of_the_warm_one(scripted, service):
    await gather(service.load(scripted.choice))
    await gather(service.build(scripted.choice, again=True))
    for _ in range(2):
        await gather(service.load(scripted.choice))
    first, second = scripted.seen("load")
    assert first["pid"] == second["pid"] and len(scripted.seen("close")) == 1


async def test_the_last_back_ends_failure_is_raised_and_can_be_tried_again(scripted, service):
    scripted.set(fail={"load": "error"})
    with pytest.raises(VlmchatError, match="scripted load failed"):
        await gather(service.load(scripted.choice))
    scripted.set(fail={})
    assert (await gather(service.load(scripted.choice))).ready


async def test_a_schema_or_a_seed_after_a_plain_question_loads_nothing_again(scripted, service):
    await gather(service.answer(scripted.choice, question("?")))
    async with ChatService() as newcomer:
        await gather(newcomer.answer(scripted.choice, question("?", schema={"const": 1}, sampling=Sampling(seed=1))))
    assert len(scripted.seen("load")) == 1 and not scripted.seen("build")
