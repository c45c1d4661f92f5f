from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from vlmchat.tui.markdown.document import Document

SAMPLE = """# Title
A line
#hashtag and **bold**

3. three
4. four
   - inner

     more

| a | b |
|---|--:|
| 猫 | 12 |
> quoted

```python
x = '''

'''
```
Done"""


def drawn(*pieces, width=40):
    document = Document(width)
    for text in accumulate(pieces):
        document = document.grown(text, finished=False)
    return document.grown("".join(pieces), finished=True).lines


def plain(source, width=40):
    return [line.plain.rstrip() for line in drawn(source, width=width)]


def test_blocks_are_laid_out():
    assert plain(SAMPLE) == [
        *("# Title", "", "A line", "#hashtag and bold", "", "3. three", "4. four", "   - inner", "", "     more", ""),
        *("a  │  b", "───┼───", "猫 │ 12", "", "▎ quoted", "", " x = '''", "", " '''", "", "Done"),
    ]


@given(st.lists(st.integers(0, len(SAMPLE))))
def test_however_it_is_cut_up_a_stream_looks_like_the_whole(cuts):
    edges = [0, *sorted(cuts), len(SAMPLE)]
    streamed = drawn(*(SAMPLE[start:end] for start, end in pairwise(edges)))
    assert [(line.plain, line.spans) for line in streamed] == [(line.plain, line.spans) for line in drawn(SAMPLE)]


def test_nothing_that_the_model_wrote_vanishes():
    for source in ("<image> and <b>tags</b>", "<div>", "[/INST] [bold]x[/", "[1]: note", "$5 and $text"):
        assert plain(source) == [source]
    assert plain("[here](http://a.example)") == ["here (http://a.example)"]
    assert plain("|a|b|\n|-|-|\n|1|2|3|")[-1].replace(" ", "") == "1│2│3"


def test_code_and_sums_without_a_fence_keep_their_marks():
    for source in (
        "def area(self):\n    if self.__size__:\n        return 2*a*b + x**2 + y**2",
        "# a comment",
        "- 5.00\n+ 2.00",
        r"\\host\_share \(x\) &amp;",
    ):
        assert plain(source, 60) == source.split("\n")
    assert plain("if a:\n\n    b()")[-1] == "     b()"
    assert plain("* **Tea**: (*hot*) 是**茶**") == ["• Tea: (hot) 是茶"]


@given(st.text("ab 猫\n\t#-*1.|`>[]()", max_size=80), st.integers(1, 30))
def test_any_text_can_be_drawn_at_any_width(source, width):
    lines = drawn(*source, width=width)
    assert not any("\n" in line.plain for line in lines)


def test_a_wide_table_wraps_its_cells():
    lines = plain("| name | note |\n|-|-|\n| tea | " + "very " * 10 + "good |", 24)
    assert max(map(len, lines)) <= 24 and "good" in lines[-1]
