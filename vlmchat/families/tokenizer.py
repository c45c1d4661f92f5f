"""A checkpoint's tokenizer, from `tokenizer.json`, from GGUF's metadata, or from the older files that some have."""

import re
from collections.abc import Iterable

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vlmchat.errors import VlmchatError
from vlmchat.families.checkpoint import Checkpoint, Config
from vlmchat.families.gguf import GgufCheckpoint
from vlmchat.families.gguf.metadata import CONTROL, QWEN_LETTERS, UNKNOWN, USER_DEFINED

_FLAGS = ("lstrip", "rstrip", "single_word", "special")


def _byte_bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]], splitter: str) -> Tokenizer:
    """GPT-2's kind. `splitter` is llama.cpp's name for the way that a text is cut into words."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    steps: list[pre_tokenizers.PreTokenizer] = []
    if letters := QWEN_LETTERS.get(splitter):
        tokenizer.normalizer = normalizers.NFC()
        words = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        )
        steps = [pre_tokenizers.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")]
    elif splitter == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not letters)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _piece_merges(pieces: Iterable[str], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece's BPE joins the two pieces whose union scores best. These come with the best first."""
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]


def _piece_bpe(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, spaced: bool, legacy: bool
) -> Tokenizer:
    """SentencePiece's kind. If it is `spaced`, a space opens each text, and if `legacy` follows each special token."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    if spaced and legacy:
        tokenizer.normalizer = normalizers.Prepend("▁")
    scheme = "first" if spaced and not legacy else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(spaced), 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _open_with(tokenizer: Tokenizer, opening: str) -> None:
    opener = (opening, tokenizer.token_to_id(opening))
    tokenizer.post_processor = processors.TemplateProcessing([opening, "$A"], special_tokens=[opener])


def _from_gguf(checkpoint: GgufCheckpoint, opening: str | None) -> Tokenizer:
    model, types = checkpoint.files.model, checkpoint.vocabulary.types
    tokens = [token.decode(errors="replace") for token in checkpoint.vocabulary.tokens]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    added = {index: kind for index, kind in enumerate(types) if kind in (CONTROL, USER_DEFINED, UNKNOWN)}
    if listed := model.metadata.get("tokenizer.ggml.merges"):
        merges = [(left, right) for left, _, right in (merge.decode().partition(" ") for merge in listed)]
    else:
        scores = model.numbers("tokenizer.ggml.scores", len(tokens))
        ranked = sorted((i for i in range(len(tokens)) if i not in added), key=scores.__getitem__, reverse=True)
        merges = _piece_merges((tokens[index] for index in ranked), vocabulary)
    llama = model.text("tokenizer.ggml.model") == "llama"
    if "<0x0A>" in vocabulary:
        spaced = model.metadata.get("tokenizer.ggml.add_space_prefix", llama)
        unknown = checkpoint.json("tokenizer_config.json").get("unk_token")
        tokenizer = _piece_bpe(vocabulary, merges, unknown, bool(spaced), legacy=True)
    else:
        tokenizer = _byte_bpe(vocabulary, merges, model.text("tokenizer.ggml.pre"))
    # The converter gives Gemma 4's marks of reasoning and tools the type of ordinary words.
    special = {i: kind != USER_DEFINED or bool(re.fullmatch(r"<\|.+>|<.+\|>", tokens[i])) for i, kind in added.items()}
    tokenizer.add_tokens([AddedToken(tokens[index], normalized=False, special=special[index]) for index in added])
    if opening and model.metadata.get("tokenizer.ggml.add_bos_token", llama):
        _open_with(tokenizer, opening)
    return tokenizer


def _added_tokens(checkpoint: Checkpoint, settings: Config) -> dict[int, Config]:
    listed = {index: {"content": text, "special": True} for text, index in checkpoint.json("added_tokens.json").items()}
    return listed | {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}


def _byte_level(checkpoint: Checkpoint, settings: Config, added: dict[int, Config]) -> Tokenizer:
    vocabulary, merges = models.BPE.read_file(*(str(checkpoint.folder / name) for name in ("vocab.json", "merges.txt")))
    vocabulary |= {token["content"]: index for index, token in added.items()}
    kind = settings.get("tokenizer_class", "")
    return _byte_bpe(vocabulary, merges, "qwen35" if "Qwen3_5" in kind else "qwen2" if "Qwen" in kind else "gpt-2")


def _sentencepiece(checkpoint: Checkpoint, settings: Config, added: dict[int, Config]) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(checkpoint.folder / "tokenizer.model"))
    pieces = dict(enumerate(model.id_to_piece(list(range(len(model))))))
    # An added token can take over a spare piece's id.
    pieces |= {index: token["content"] for index, token in added.items()}
    vocabulary = {piece: index for index, piece in pieces.items()}
    joined = sorted((index for index in range(len(model)) if index not in added), key=model.get_score, reverse=True)
    merges, spaced = _piece_merges(map(pieces.__getitem__, joined), vocabulary), model.normalize("a").startswith("▁")
    return _piece_bpe(vocabulary, merges, pieces[model.unk_id()], spaced, settings.get("legacy", True))


def _assemble(checkpoint: Checkpoint, source: str, opening: str | None) -> Tokenizer:
    settings = checkpoint.json("tokenizer_config.json")
    added = _added_tokens(checkpoint, settings)
    tokenizer = (_byte_level if source == "vocab.json" else _sentencepiece)(checkpoint, settings, added)
    flagged = [(token["content"], {flag: token.get(flag, False) for flag in _FLAGS}) for token in added.values()]
    tokenizer.add_tokens([AddedToken(text, normalized=False, **flags) for text, flags in flagged])
    if opening and settings.get("add_bos_token", source == "tokenizer.model"):
        _open_with(tokenizer, opening)
    return tokenizer


def load_tokenizer(checkpoint: Checkpoint, opening: str | None) -> Tokenizer:
    """`opening` is the text of the token that begins a sequence."""
    present = (
        name for name in ("tokenizer.json", "vocab.json", "tokenizer.model") if (checkpoint.folder / name).exists()
    )
    source = next(present, "tokenizer.json")
    try:
        if isinstance(checkpoint, GgufCheckpoint):
            tokenizer = _from_gguf(checkpoint, opening)
        elif source == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(checkpoint.folder / source))
        else:
            tokenizer = _assemble(checkpoint, source, opening)
    except VlmchatError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise checkpoint.damaged(source, error) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    newline = tokenizer.token_to_id("<0x0A>")
    if newline is not None and tokenizer.decode([newline]) == "<0x0A>":
        # DePlot ends the rows of its tables with a byte that its own decoder leaves spelled out.
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), tokenizer.decoder])
    return tokenizer
