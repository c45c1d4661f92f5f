"""Markdown from what a model writes of a page: DocTags, or Markdown that may be fenced and have LaTeX tables."""

import re
from itertools import count

_ELEMENT = re.compile(r"(?s)<(ordered_list|unordered_list|otsl|picture|chart|[a-z][a-z_]*\d?)>(.*?)(?:</\1>|\Z)")
_FRAME = re.compile(
    r"</?doctag>|<loc_\d+>|<page_break>|</?(?:group|inline|form|key_value_region)>|</?(?:key|value|link)_\d+>"
)
_CELL = re.compile(r"<(?:[feulx]cel|[cr]hed|srow)>")
_CAPTION = re.compile(r"(?s)<caption>(.*?)</caption>")
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}
_TABULAR = re.compile(r"(?s)\\begin\{tabular\}\{(?:[^{}]|\{[^{}]*\})*\}(.*?)\\end\{tabular\}")


def from_doctags(tags: str) -> str:
    """An element that was cut off ends with the text. Words outside any element are kept."""
    pieces = _ELEMENT.split(_FRAME.sub("", tags))
    blocks = [escaped(pieces[0])]
    for name, content, between in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        blocks += [_block(name, content.strip()), escaped(between)]
    return "\n\n".join(filter(None, blocks))


def _block(name: str, content: str) -> str:
    if name in ("ordered_list", "unordered_list"):
        marks = (f"{number}. " if name == "ordered_list" else "- " for number in count(1))
        items = filter(str.strip, re.split(r"</?(?:list_item|(?:un)?ordered_list)>", content))
        marked = r"^\s*(?:\d+[.)]|[-\u2022\u00b7])\s+" if name == "ordered_list" else r"^\s*[-\u2022\u00b7]\s+"
        return "\n".join(_item(mark, item, marked) for mark, item in zip(marks, items, strict=False))
    if name in ("otsl", "picture", "chart"):
        captions, cells = [*map(escaped, _CAPTION.findall(content))], _CAPTION.sub("", content)
        rows = [[*map(escaped, _CELL.split(row)[1:])] for row in re.sub("</?otsl>", "", cells).split("<nl>")]
        return "\n\n".join([*captions, table(rows) or "<!-- picture -->"])
    if name == "code":
        language, code = re.findall(r"(?s)\A(?:<_([\w+#]+)_>)?(.*)", content)[0]
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        return f"{fence}{language.lower().replace('unknown', '')}\n{code}\n{fence}"
    if name == "formula":
        return f"$${content}$$"
    if name == "title" or name.startswith("section_header"):
        return "#" * min(int(name[-1]) + 1 if name[-1].isdigit() else 1, 6) + " " + escaped(content)
    return _CHECKBOXES.get(name, "- " * (name == "list_item")) + escaped(content)


def _item(mark: str, item: str, marked: str) -> str:
    """A list that goes on from the page before keeps its own numbers."""
    number = re.match(r"\s*(\d+)[.)]\s", item) if mark[0].isdigit() else None
    return (f"{number[1]}. " if number else mark) + escaped(re.sub(marked, "", item))


def escaped(text: str) -> str:
    text = re.sub(r"[\\`*_\[<|]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(?=[#>]|[-+] |[-=]+$|~~~)", r"\\", text)


def table(rows: list[list[str]]) -> str:
    """Markdown has no merged cells, so their text stands in the first."""
    if not (rows := [row for row in rows if row]):
        return ""
    width = max(map(len, rows))
    head, *body = ("| " + " | ".join(row + [""] * (width - len(row))) + " |" for row in rows)
    return "\n".join([head, "|" + " --- |" * width, *body])


def tidied(text: str) -> str:
    """A comment that is left could hide the pages after it, or pass for a page mark, so it is shown as text."""
    text = re.sub(r"(?s)\A\s*```(?:markdown|md)?\n(.*?)(?:\n```)?\s*\Z", r"\1", text)
    text = re.sub(r"<!-- (Table|Image) \([\d, ]+\) -->\n?", lambda found: "\0" * (found[1] == "Image"), text)
    text = _TABULAR.sub(_from_latex, text).replace("<!--", "\\<!--").replace("\0", "<!-- picture -->\n").strip()
    return text + "\n```" * (len(re.findall("(?m)^```", text)) % 2)


def _from_latex(tabular: re.Match[str]) -> str:
    body = re.sub(r"\\(?:hline|toprule|midrule|bottomrule|cline\{.*?\})", "", tabular[1])
    body = re.sub(r"\\textbf\{([^{}]*)\}", r"**\1**", body)
    body = re.sub(r"\\multirow\{.*?\}\{.*?\}\{([^{}]*)\}", r"\1", body)
    body = re.sub(r"\\multicolumn\{(\d\d?)\}\{.*?\}\{([^{}]*)\}", lambda cell: cell[2] + "&" * (int(cell[1]) - 1), body)
    rows = [re.split(r"(?<!\\)&", row) for row in body.split("\\\\") if row.strip()]
    return table([[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows])
