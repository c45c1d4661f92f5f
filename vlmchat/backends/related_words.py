"""Query expansion by embeddings: the words of a document that lie nearest to a question.

It runs as a process of its own. stdin has the question and the words as a line of JSON, and stdout gets the nearest.
"""

import json
import sys
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from vlmchat import machine
from vlmchat.backends.ort import ort

_LEAST_COSINE = 0.35
_MOST = 4
_BATCH = 256


class Embedder:
    def __init__(self, model: str, tokenizer: str) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = machine.cores()
        self._session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(128)

    def embed(self, words: list[str]) -> NDArray[np.float32]:
        """Mean-pooled unit vectors. Words with equally many tokens go together, so nothing is padded."""
        ids = [each.ids for each in self._tokenizer.encode_batch(words)]
        order, rows = sorted(range(len(ids)), key=lambda index: len(ids[index])), []
        for _, group in groupby((ids[index] for index in order), len):
            alike = np.array([*group], np.int64)
            for batch in np.split(alike, range(_BATCH, len(alike), _BATCH)):
                inputs = {"input_ids": batch, "attention_mask": np.ones_like(batch), "token_type_ids": batch * 0}
                rows.append(self._session.run(None, inputs)[0].mean(axis=1))
        vectors: NDArray[np.float32] = np.concatenate(rows)[np.argsort(order)]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors


def main() -> None:
    (asked, words), embedder = json.loads(sys.stdin.readline()), Embedder(*sys.argv[1:])
    cosines = embedder.embed(words) @ embedder.embed([asked])[0]
    nearest = [index for index in np.argsort(-cosines)[:_MOST] if cosines[index] >= _LEAST_COSINE]
    print(json.dumps([(words[index], float(cosines[index])) for index in nearest]))


if __name__ == "__main__":
    main()
