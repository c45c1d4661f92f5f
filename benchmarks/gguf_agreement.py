"""How closely the `cpu` engine of a GGUF model follows llama.cpp on the same file, and whether it reads signs.

Both get the same token ids of text alone, since they resize pictures differently. Ours is led along llama.cpp's answer.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np

from benchmarks.cpu.decoders import program
from benchmarks.processes import serving
from tests.contract.runners import load
from tests.drawing import as_picture, sign
from vlmchat.engine.check import Trace, compare, trace
from vlmchat.families import open_family
from vlmchat.families.gguf import model_files
from vlmchat.request import Request, Sampling, Turn

QUESTIONS = "Write a story about a harbour.", "How do you bake bread?", "List ten animals.", "Explain the tides."
WORDS = "EXIT", "OPEN"
TOKENS, LIKELIEST = 40, 100


def _answers(server: str, file: Path, prompts: list[list[int]], socket: Path) -> list[list[dict]]:
    """For each prompt, llama.cpp's greedy tokens, each with the likeliest others."""
    command = server, "--model", file, "--host", socket, "-c", 512, "-np", 1, "-t", 1
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        httpx.Client(base_url="http://localhost", transport=transport, timeout=None) as client,
        serving(client, *command),
    ):
        body = {"n_predict": TOKENS, "n_probs": LIKELIEST, "temperature": 0, "cache_prompt": False}
        replies = [client.post("/completion", json=body | {"prompt": prompt}) for prompt in prompts]
        return [reply.raise_for_status().json()["completion_probabilities"] for reply in replies]


def _column(answer: list[dict], key: str) -> np.ndarray:
    return np.array([[other[key] for other in token["top_logprobs"]] for token in answer])


def check(path: Path, server: str, scratch: Path) -> None:
    requests, family = [Request((Turn.of("user", question),)) for question in QUESTIONS], open_family(path)
    prompts = [family.prompt(request, "cpu").ids.tolist() for request in requests]
    answers = _answers(server, model_files(path)[0], prompts, scratch / "server.sock")
    theirs = [Trace([token["id"] for token in each], list(_column(each, "logprob")), 0, 0) for each in answers]
    for weights in ("full", "8bit"):
        loop, ours = load(path, "cpu", scratch, weights), []
        for request, answer, reference in zip(requests, answers, theirs, strict=True):
            own = trace(loop, request, reference.tokens)
            ours.append(replace(own, logits=list(np.take_along_axis(np.array(own.logits), _column(answer, "id"), 1))))
        print(f"{path.name} at {weights}: {compare(theirs, ours)}")
    for word in WORDS:
        turn = Turn.of("user", "What does the sign say?", (as_picture(sign(word)),))
        answer = trace(loop, Request((turn,), detail="low", sampling=Sampling(16)))
        print(f"  {word}: {family.text.decode(answer.tokens)!r}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files, each with its mmproj beside it")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs, if not on the PATH")
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            check(model, program("llama-server", options.llama), Path(folder))
