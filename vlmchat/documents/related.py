"""Query expansion for a question whose words a document mostly lacks."""

import asyncio
import json
from collections import Counter
from contextlib import aclosing

from vlmchat.documents import question
from vlmchat.documents.index import Index
from vlmchat.documents.model_process import ModelProcess
from vlmchat.documents.search import Query
from vlmchat.errors import VlmchatError
from vlmchat.events import Events, Notice, Progress
from vlmchat.models import search_models
from vlmchat.pictures.source import some_of

_MOST_WORDS = 10_000


class RelatedWords:
    def __init__(self, indexes: list[Index], asked: str, offline: bool) -> None:
        self._indexes, self._asked, self._offline = indexes, asked, offline
        self.query: Query = []
        """After `find`: the document's own words, each weighted by how alike it is."""

    async def find(self) -> Events:
        terms = question.terms(self._asked)
        absent = [term for term in terms if not any(index.has(term) for index in self._indexes)]
        if not absent or 2 * len(absent) < len(terms):
            return
        if not (english := [term for term in absent if term.isascii() and term.isalpha()]):
            return
        title, module = "The model for similar words", "vlmchat.backends.related_words"
        async with aclosing(ModelProcess(title, module, search_models.EMBEDDING, self._offline)) as embedder:
            async with aclosing(embedder.prepare()) as events:
                async for event in events:
                    yield event
            if embedder.available:
                yield Progress("read", "Looking for similar words")
                try:
                    nearest = await self._nearest(embedder)
                    self.query = [(cosine / nearest[0][1], [word]) for word, cosine in nearest if word not in terms]
                except VlmchatError as error:
                    yield Notice(f"{error.cause} {error.hint}")
        found = some_of([*dict.fromkeys(words[0] for _, words in self.query)], 8)
        instead = f" The search also goes by similar words: {found}." * bool(found)
        yield Notice(f"No page has these words: {some_of(english, 8)}.{instead}")

    async def _nearest(self, embedder: ModelProcess) -> list[tuple[str, float]]:
        counts = sum([await asyncio.to_thread(index.word_counts) for index in self._indexes], Counter[str]())
        words = sorted(counts, key=lambda word: (counts[word], word))[:_MOST_WORDS]  # Rare ones tell pages apart.
        request = json.dumps([self._asked.encode(errors="replace").decode(), words]).encode() + b"\n"
        return [(word, cosine) for word, cosine in await embedder.ask(request)] if words else []
