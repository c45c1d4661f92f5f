"""What a question asks of a long document: certain pages, all of them, or those that have its words."""

import json
import re
import unicodedata
from itertools import pairwise
from typing import Any, Literal

from vlmchat.pictures.selection import page_numbers

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Scripts whose words are not parted by spaces, or take endings. Each character is indexed as a word."""
_JOINED = re.compile(r"\b[^\W_]+(?:-[^\W_]+)+")
_MOST_TERMS = 200
_COMMON_WORDS = (
    "a about according also am an and answer any anything are as at be been briefly but by can could did do document"
    " does file for from give had has have he her here his how i if in into is it its many me mean much my no not of on"
    " one or our page pages pdf please s said say says she should so t tell than that the their them then there these"
    " they this those to us was we were what when where which who whom whose why will with would you your"
    " again elaborate else explain get go might more must need ok okay really shall shorter sure thank thanks translate"
    " want yes"
    " der die das ist wie wo wer wann und ein eine le la les des du est quel quelle que qui el los las de es cual cuál"
    " qué"
)
_COMMON = frozenset(_COMMON_WORDS.split())

_IT = r"(?:this|it|(?:this|the) (?:document|pdf|file|book|report|paper|manual|contract))"
_LISTING = re.compile(
    r"(?i)\b(?:list|find|give|extract|show|name|collect|quote|get|what are|which are|who are)\b[^.?!]{0,30}?"
    r"\b(?:all|every|each)\b|^\W*(?:please )?(?:list|enumerate|transcribe|proofread)\b|\b(?:each|every|which) pages\b"
    rf"|\b(?:each|every) page\b|\btranslate {_IT}\W*$"
    r"|\b(?:liste|nenne|lista|enumera|elenca)\w*\b.{0,30}\b(?:alle|tou(?:te)?s|tod[ao]s|tutt[ei])\b|列出|列举|列舉|すべて|全て"
)
_WHOLE = re.compile(
    r"(?i)\b(?:summari[sz]e|sum up|tl;?dr|gist|(?:a|an|short|brief|quick) (?:summary|overview|outline|synopsis)"
    r"|(?:main|key) (?:points|ideas|topics|themes|findings|takeaways)|how many times|how often (?:is|does).*"
    r"(?:mention|appear|occur)\w*|count (?:the|all|every|how)"
    r"|how many (?!pages).*(?:are there|mentioned|listed|in total|in all)"
    r"|(?:whole|entire) (?:document|pdf|file|book|report|thing)|all (?:the |of the )?pages|anywhere"
    r"|throughout|(?:total|sum|average) (?:of|for|across) (?:all|every)|add up"
    rf"|what(?:['\u2019]s| is) {_IT} about\W*$|(?:describe|explain|read|review) {_IT}\W*$"
    r"|zusammenfass\w*|fasse\b.*\bzusammen|r[ée]sum(?:e|ez|er|en|a|ir)\b(?<!resume)|riassum\w*|samenvat\w*)"
    r"|^\W*(?:summary|overview|resume)\b|总结|總結|概括|要約|まとめて|요약|резюм|перескаж"
)
_PAGE_RANGE = r"\d{1,6}(?:\s*(?:-|\u2013|to|through)\s*\d{1,6})?"
_NAMED_PAGES = re.compile(
    rf"(?i)\b(?:(?:page|seite|página|pagina|p\.)\s*({_PAGE_RANGE})"
    rf"|(?:pages|seiten|páginas|pp\.)\s*({_PAGE_RANGE}(?:\s*(?:,\s*and|,|and|&)\s*{_PAGE_RANGE})*))"
    r"|第\s*(\d{1,6})\s*[页頁]|(\d{1,6})\s*ページ"
)


def scope(question: str, schema: dict[str, Any] | None = None) -> Literal["listing", "whole", "lookup"]:
    """A listing's parts can simply follow each other, while those of the whole must be combined."""
    if _LISTING.search(question):
        return "whole" if schema else "listing"
    return "whole" if _WHOLE.search(question) or '"array"' in json.dumps(schema) else "lookup"


def named_pages(question: str, count: int) -> list[int]:
    """Such as "page 12", "pages 3-5 and 9" or "the last page"."""
    listed = ",".join(map("".join, _NAMED_PAGES.findall(question)))
    ranges = [[int(each) for each in re.findall(r"\d+", span)] for span in re.findall(_PAGE_RANGE, listed)]
    ranges += [[1]] * bool(re.search(r"(?i)\b((first|cover|title|front) page|how many pages)\b", question))
    ranges += [[count]] * bool(re.search(r"(?i)\b(last|final) page\b", question))
    return page_numbers([(ends[0], ends[-1]) for ends in ranges if min(ends)], count)


def indexed(text: str) -> str:
    """`text` as FTS5 should split it. "Wi-Fi" is also there as "WiFi"."""
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    joined = [word.replace("-", "") for word in _JOINED.findall(text)] if "-" in text else []
    return " ".join([text if text.isascii() else re.sub(f"[{_UNSPACED}]", r" \g<0> ", text), *joined])


def terms(question: str) -> list[str]:
    """The words worth searching for, in order. In unspaced scripts those are all pairs of characters."""
    text, found = unicodedata.normalize("NFKC", question.encode(errors="replace").decode()).lower(), []
    text = re.sub(r"\bhow (long|often|far|old|big|large|soon)\b", " ", text)
    for word in re.findall(rf"[{_UNSPACED}]+|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff]|-(?=\w))+", text):
        if re.match(f"[{_UNSPACED}]", word):
            found += [*map(" ".join, pairwise(word))] or [word]
        elif word not in _COMMON:
            found += [word, word.replace("-", "")]
    return [*dict.fromkeys(found)][:_MOST_TERMS]


def match(searched: list[str]) -> str:
    """An FTS5 query for any of these terms, in which two that stand close together count again."""
    phrases = [f'"{term}"' for term in searched]
    pairs = [*pairwise(phrases), *zip(phrases, phrases[2:], strict=False)]
    return " OR ".join([*phrases, *(f"NEAR({one} {other}, 4)" for one, other in pairs)])
