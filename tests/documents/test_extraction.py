"""The default way to transcribe, and the search of scans, with the OCR model's real weights."""

import re
from contextlib import aclosing
from importlib.metadata import distribution

import onnx
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.documents.drawn import book, lines, scanned, slide
from tests.pictures.files import HELVETICA
from tests.scripted.fixtures import vlmchat
from vlmchat import paths
from vlmchat.documents import layout
from vlmchat.documents.extraction import extract
from vlmchat.documents.scans import Ocr
from vlmchat.errors import VlmchatError
from vlmchat.models import search_models
from vlmchat.pictures import edit, load
from vlmchat.pictures.source import TextBox

SIZE = 330, 200
FEES = """# Service fees

These fees apply from May.

| Item | Price |
| --- | --- |
| Cleaning | 40.00 |
| Repair | 125.50 |"""


def at(x, y, text, before=""):
    return lines(text, 0, f"{x - 60} {y} Td {before}")


def fees():
    heading = at(20, 165, "Service fees", "/F 22 Tf") + at(20, 135, "These fees apply from May.")
    return heading + at(20, 105, "Item\nCleaning\nRepair") + at(200, 105, "Price\n40.00\n125.50")


def drawn(content):
    return edit.to_image(load.load_bytes(book([content], SIZE), "page").pictures[0]).reduce(2)


@pytest.fixture(scope="session")
def ocr_files(tmp_path_factory):
    """RapidOCR's conversion of the model. Its letters are written out as PaddleOCR's export writes them."""
    models = distribution("rapidocr").locate_file("rapidocr/models")
    detector, recogniser = (models / f"PP-OCRv6_{part}_small.onnx" for part in ("det", "rec"))
    letters = next(each.value for each in onnx.load(recogniser).metadata_props if each.key == "character")
    settings = {"PostProcess": {"name": "CTCLabelDecode", "character_dict": letters.rstrip("\n").split("\n")}}
    path = tmp_path_factory.mktemp("ocr") / "inference.yml"
    path.write_text(yaml.dump(settings, Dumper=yaml.CSafeDumper, allow_unicode=True), encoding="utf-8")
    return detector, recogniser, path


@pytest.fixture
def ocr_model(ocr_files):
    places = search_models._places(search_models.OCR, paths.models_dir())
    for place, file in zip(places, ocr_files, strict=True):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(file)
    return places


async def extracted(*files):
    """Each file's Markdown and flaw."""

    async def without_ocr(picture):
        return "By the model.", ""

    async with aclosing(Ocr(offline=True)) as ocr:
        [event async for event in ocr.prepare()]
        results = []
        for data in files:
            (path := paths.data_dir() / "page.pdf").write_bytes(data)
            (picture,) = load.load_page(load.pages_of(str(path), None)[0], 1).pictures
            results.append(await extract(picture, ocr, without_ocr))
        return results


def test_the_command_reads_photos_any_way_up_with_no_language_model(ocr_model, tmp_path):
    page = drawn(fees())
    for degrees in (2, 90, 180):
        page.rotate(degrees, 3, expand=True, fillcolor="white").save(tmp_path / f"{degrees}.png")
    result = vlmchat("transcribe", "2.png", "90.png", "180.png", "--offline", cwd=tmp_path)
    written = result.stdout.rstrip().replace("## ", "# ")  # OCR tells a heading's size only roughly.
    assert re.split(r"\n*<!-- \d+\.png, page 1 -->\n\n", written) == ["", FEES, FEES, FEES]
    assert result.returncode == 0


async def test_what_a_page_shows_counts_and_what_cannot_be_read_is_marked(ocr_model):
    lying = book([at(20, 100, "the monthly rent is due"), b"1 beginbfrange <61> <7a> <0430> endbfrange"], SIZE)
    lying = lying.replace(HELVETICA, HELVETICA[:-2] + b" /ToUnicode 7 0 R>>")
    with load.open_document(load.load_bytes(lying, "a.pdf", any_length=True).pictures[0].origin.file) as source:
        assert "rent" not in source.text(0, False).text
    mirrored = drawn(at(20, 100, "Nobody can read these words\nbackwards in a mirror")).transpose(0)
    (text, flaw), (_, doubt) = await extracted(lying, scanned([mirrored], resolution=110))
    assert (text, flaw) == ("the monthly rent is due", "") and "unsure" in doubt


async def test_a_scan_is_searched_by_ocr(ocr_model, asker):
    asker.context_tokens = 300
    pages = [slide(words, (320, 120)).resize((640, 240)) for words in ("Visitors park here", "The password is kiwi")]
    pictures = load.load_bytes(scanned(pages), "scan.pdf", any_length=True).pictures
    assert await asker.pages(pictures, "What is the password?") == (2,) and len(asker.requests) == 1


async def test_a_damaged_model_says_what_to_remove(ocr_model):
    ocr_model[0].unlink()
    ocr_model[0].write_bytes(b"damaged")
    with pytest.raises(VlmchatError, match="The OCR model failed") as caught:
        await extracted(scanned([slide("Words")]))
    assert str(paths.models_dir() / ".search") in caught.value.hint


async def test_a_text_layer_needs_no_model_and_gives_only_what_shows():
    hidden = at(20, 30, "Free", "1 g") + at(90, 30, "Gratis", "3 Tr")
    sideways = book([b"0 1 -1 0 200 0 cm " + fees()], SIZE[::-1])
    results = await extracted(book([fees() + hidden], SIZE), sideways, scanned([slide("Words")]))
    assert [text for text, _ in results] == [FEES, FEES, "By the model."]


def page_of(text):
    """Each letter is half a font size wide."""
    rows = enumerate(text.split("\n"))
    return [TextBox(w[0], w.start() / 2, w.end() / 2, 1.2 * y, 1) for y, row in rows for w in re.finditer(r"\S+", row)]


def test_columns_are_read_down_and_tables_across():
    page = """\
A title that runs right across both of the columns below it

The left column begins here     and only then does the right
and goes on for some lines,     column follow, with its own
until it comes to an end.       lines, down to the last one.



Monthly rent of the apartment   Paid before the third of the month
Deposit, held by the landlord   Returned after the final inspection
Service charges for the year    Settled once the accounts are done



• one *star*
• two"""
    assert layout.to_markdown(page_of(page)).split("\n\n") == [
        "A title that runs right across both of the columns below it",
        "The left column begins here\nand goes on for some lines,\nuntil it comes to an end.",
        "and only then does the right\ncolumn follow, with its own\nlines, down to the last one.",
        "| Monthly rent of the apartment | Paid before the third of the month |\n| --- | --- |\n"
        "| Deposit, held by the landlord | Returned after the final inspection |\n"
        "| Service charges for the year | Settled once the accounts are done |",
        "- one \\*star\\*\n- two",
    ]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 25), st.integers(0, 12), st.integers(1, 3)), max_size=25))
def test_no_word_is_lost_or_doubled(places):
    boxes = [TextBox(f"w{n}x", x, x + width, y, size) for n, (x, width, y, size) in enumerate(places)]
    assert sorted(re.findall(r"w\d+x", layout.to_markdown(boxes))) == sorted(box.text for box in boxes)
