"""The prompts with which families were taught to write out a page."""

from vlmchat.families.base import Family

DOCLING = "ibm-granite/granite-docling-258M"
"""The smallest published model that is trained to write out pages."""
PLAIN = "Transcribe all the text on this page as Markdown, in reading order, with its headings and tables."
_SMOLVLM = ("idefics3", "smolvlm")
_READ = "Read all the text in the image."


def writes_doctags(family: Family | None) -> bool:
    """SmolDocling and Granite-Docling are SmolVLMs, and only their vocabulary tells them from others."""
    return family is not None and family.text.tokenizer.token_to_id("<doctag>") is not None


def is_untaught(family: Family | None) -> bool:
    """Plain SmolVLM answers questions about a page, and has no published prompt for writing one out."""
    return family is not None and family.checkpoint.config.get("model_type") in _SMOLVLM and not writes_doctags(family)


def prompts(family: Family | None) -> tuple[str, str]:
    """For a page, and for a second try. `None` is a server's model."""
    model_type = str(family.checkpoint.config.get("model_type")) if family else ""
    if model_type in _SMOLVLM:
        return ("Convert this page to docling.",) * 2 if writes_doctags(family) else (_READ, PLAIN)
    return ("qwenvl markdown", PLAIN) if model_type.startswith("qwen3_vl") else (PLAIN, _READ)
