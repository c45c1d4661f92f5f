import asyncio
from functools import partial

import pytest

from tests.documents.drawn import handbook, scanned, slide
from tests.scripted.fixtures import vlmchat
from vlmchat.documents import markdown
from vlmchat.documents.transcription import Journal, read_with, transcribe
from vlmchat.errors import InputError
from vlmchat.pictures import load
from vlmchat.request import Request


def test_doctags_become_markdown():
    tags = (
        "<doctag><title><loc_1><loc_2>Fees</title>\n<section_header_level_1><loc_3>In 2*3</section_header_level_1>"
        "<text>a <b> c</text><ordered_list><list_item>4. four</list_item><list_item>5. five</list_item></ordered_list>"
        "<otsl><loc_4><ched>Item<lcel><nl><fcel>a|b<ecel><nl><caption><loc_5>Table 1</caption></otsl>"
        "<picture><loc_6><logo></picture><code><_Python_>x = 1</code><text>Cut o"
    )
    assert markdown.from_doctags(tags).split("\n\n") == [
        "# Fees",
        "## In 2\\*3",
        "a \\<b> c",
        "4. four\n5. five",
        "Table 1",
        "| Item |  |\n| --- | --- |\n| a\\|b |  |",
        "<!-- picture -->",
        "```python\nx = 1\n```",
        "Cut o",
    ]


def test_fences_go_and_latex_tables_become_markdown():
    table = r"\begin{tabular}{|l|r|}\hline A & B \\ 1 & 2 \\\end{tabular}"
    said = f"```markdown\n<!-- Table (1, 2, 3, 4) -->\n{table}\n```"
    assert markdown.tidied(said) == "| A | B |\n| --- | --- |\n| 1 | 2 |"
    assert markdown.tidied("a <!-- b\n```\nopen") == "a \\<!-- b\n```\nopen\n```"


async def test_pages_are_tried_again_or_marked_and_only_marked_ones_are_done_again(asker, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmchat.pictures.pdf._SHORTEST_LONG_SIDE", 256)
    (path := tmp_path / "scan.pdf").write_bytes(scanned([slide(words, (96, 96)) for words in ("a", "b", "c", "")]))
    script = {"1": ["one"], "2": [("tw tw", "loop"), "two"], "3": [("thr", "length"), ("th", "loop"), "three"]}
    asker.say = lambda request: script[request.turns[0].pictures[0].name[-1]].pop(0)

    async def run():
        journal, read = Journal(tmp_path / "out.md.part", "job"), partial(read_with, asker.model, Request(()))
        return [page async for page in transcribe([load.pages_of(str(path), None)[0]], read, journal)]

    pages = await run()
    assert [page.text for page in pages] == ["one", "two", "thr", ""]
    assert ["incomplete" in page.markdown for page in pages] == [False, False, True, False]
    with (tmp_path / "out.md.part").open("a") as file:
        file.write('\n{"page": "half a li')
    assert [page.text for page in await run()] == ["one", "two", "three", ""]
    assert [page.text for page in await run()] == ["one", "two", "three", ""]


def test_another_file_is_not_taken_for_a_journal(tmp_path):
    (tmp_path / "a.part").write_text('{"vlmchat_transcription": 2}')
    with pytest.raises(InputError, match="not from this release"):
        Journal(tmp_path / "a.part", "job")


def test_the_command_writes_files_in_order_and_overwrites_nothing(scripted, tmp_path):
    (tmp_path / "a.pdf").write_bytes(handbook(2))
    slide("Photo").save(tmp_path / "b.png")
    scripted.set(answer="Words.")
    command = "transcribe", "a.pdf", "b.png", "-o", "out.md", "-m", scripted.choice.model
    result = vlmchat(*command, cwd=tmp_path)
    assert result.returncode == 0 and "not trained to transcribe" in result.stderr
    marks = "a.pdf, page 1", "a.pdf, page 2", "b.png, page 1"
    assert (tmp_path / "out.md").read_text() == "\n".join(f"<!-- {mark} -->\n\nWords.\n" for mark in marks)
    assert not (tmp_path / "out.md.part").exists()
    assert "exists already" in vlmchat(*command, cwd=tmp_path).stderr


@pytest.mark.parametrize(("most_bytes", "expected"), [(10**9, 3), (0, 1)])
async def test_pages_go_on_behind_a_slow_one_within_the_limits(most_bytes, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmchat.pictures.pdf._SHORTEST_LONG_SIDE", 256)
    monkeypatch.setattr("vlmchat.documents.transcription.pixel_budget", lambda: most_bytes)
    (path := tmp_path / "scan.pdf").write_bytes(scanned([slide(words, (96, 96)) for words in "abcdef"]))
    reading, counts, full, last = set(), [], asyncio.Event(), asyncio.Event()

    async def read(page):
        reading.add(number := page.name[-1])
        counts.append(len(reading))
        if len(reading) == expected:
            full.set()
        if number == "6" or expected == 1:
            last.set()
        await (last if number == "1" else full).wait()
        reading.remove(number)
        return number, ""

    pages = transcribe([load.pages_of(str(path), None)[0]], read, Journal(None, "job"), at_once=3)
    assert [page.text async for page in pages] == [*"123456"] and max(counts) == expected


async def test_no_page_begins_after_a_failure_and_those_before_it_still_come(tmp_path, monkeypatch):
    monkeypatch.setattr("vlmchat.pictures.pdf._SHORTEST_LONG_SIDE", 256)
    (path := tmp_path / "scan.pdf").write_bytes(scanned([slide(words, (96, 96)) for words in "abcdef"]))
    begun, failed = [], asyncio.Event()

    async def read(page):
        begun.append(page.name[-1])
        if begun[-1] != "1":
            asyncio.get_running_loop().call_later(0.05, failed.set)
            raise OSError("the server is down")
        await failed.wait()
        return "one", ""

    pages = transcribe([load.pages_of(str(path), None)[0]], read, Journal(None, "job"), at_once=2)
    assert (await anext(pages)).text == "one"
    with pytest.raises(OSError, match="down"):
        await anext(pages)
    assert sorted(begun) == ["1", "2"]
