"""The starter's answer about a photo, from `cpu`, `onnx` and llama.cpp in turn, each as a fresh process."""

import argparse
import json
import socket
import sys
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx

from benchmarks.cpu import gguf_files, pictures
from benchmarks.cpu.decoders import medians, program
from benchmarks.processes import VLMCHAT, fresh_home, run, serving
from vlmchat import machine
from vlmchat.backends.cpu import library
from vlmchat.backends.limits import cpu_decode_limit, read_rate
from vlmchat.backends.ort.limits import first_token_limit_s
from vlmchat.families import open_family
from vlmchat.models import catalogue, store
from vlmchat.request import Picture, Request, Turn

QUESTION = "Describe this picture in detail."
TOKENS = 64
Figures = dict[str, float]


def _require_full_answer(text: str, tokens: int, cached_tokens: int) -> None:
    if cached_tokens or tokens != TOKENS or "coffee" not in text:
        raise SystemExit(f"This is no cold, full-length answer about a cup of coffee: {text}")


def ours(photo: Path, backend: str) -> Figures:
    flags = "--backend", backend, "--detail", "high", "--temperature", 0, "--max-tokens", TOKENS, "--json"
    finished = run(*VLMCHAT, "ask", photo, QUESTION, *flags)
    answer = json.loads(finished.stdout)
    usage = answer["usage"]
    _require_full_answer(answer["text"], usage["completion_tokens"], usage["cached_tokens"])
    return answer["timings"] | {"prompt_tokens": usage["prompt_tokens"], "peak_gb": finished.peak_bytes / 1e9}


def llama_cpp(photo: Path, server: list[object]) -> Figures:
    """By the server's own timings, which leave out its start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    image = {"url": f"data:image/jpeg;base64,{b64encode(photo.read_bytes()).decode()}"}
    message = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}],
    }
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
        serving(client, *server, "--port", port),
    ):
        body = {"messages": [message], "max_tokens": TOKENS, "temperature": 0}
        answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    timings = answer["timings"]
    _require_full_answer(answer["choices"][0]["message"]["content"], timings["predicted_n"], timings["cache_n"])
    return {
        "first_token_s": timings["prompt_ms"] / 1e3,
        "tokens_per_s": timings["predicted_per_second"],
        "prompt_tokens": timings["prompt_n"],
    }


def contenders(home: Path, folder: Path, options: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    photo, family = home / "photo.jpg", open_family(folder)
    pictures.photo().save(photo, quality=90)
    gguf_files.write_decoder(family, decoder := home / "decoder.gguf")
    gguf_files.write_vision(family, vision := home / "vision.gguf", options.vision)
    server = [program("llama-server", options.llama), "--model", decoder, "--mmproj", vision, "-t", machine.cores()]
    server += f"-c 2048 -np 1 --flash-attn {options.flash} --no-jinja --chat-template smolvlm".split()
    own = {f"vlmchat {backend}": partial(ours, photo, backend) for backend in options.backends}
    return own | {"llama.cpp": partial(llama_cpp, photo, server)}


def limits(folder: Path) -> Figures:
    family, photo, rate = open_family(folder), pictures.photo(), read_rate()
    turn = Turn.of("user", QUESTION, (Picture.of(*photo.size, photo.tobytes()),))
    prompt = family.prompt(Request((turn,), detail="high"), "cpu")
    return {
        "read_gb_per_s": rate / 1e9,
        "decode_limit_tokens_per_s": cpu_decode_limit(family, "8bit", len(prompt), rate),
        "first_token_limit_s": first_token_limit_s(family, prompt, "cpu"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the figures are medians over the rounds")
    parser.add_argument("--backends", nargs="+", default=["cpu", "onnx"], choices=["cpu", "onnx"])
    parser.add_argument("--vision", default="f16", choices=["f16", "q8_0"], help="the type of llama.cpp's encoder")
    parser.add_argument("--flash", default="on", choices=["on", "off"], help="llama.cpp's flash attention")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs, if not on the PATH")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()
    with fresh_home() as home:
        run(*VLMCHAT, "pull", catalogue.STARTER)
        builds = {
            each: run(*VLMCHAT, "build", catalogue.STARTER, "--backend", each).seconds for each in options.backends
        }
        folder = store.require(catalogue.STARTER).folder
        measures = contenders(home, folder, options)
        rounds: dict[str, list[Figures]] = {name: [] for name in measures}
        ceilings = []
        for _ in range(options.rounds):
            ceilings.append(limits(folder))  # in each round, as a shared machine's speed drifts
            for name, measure in measures.items():
                rounds[name].append(measure())
                print(name, {key: round(value, 2) for key, value in rounds[name][-1].items()}, file=sys.stderr)
    results = {
        "machine": f"{machine.cpu_name()}, {machine.cores()} cores",
        "kernels": library.chosen_variant(),
        "llama.cpp": f"{options.vision} vision, flash attention {options.flash}",
        "build_s": builds,
        **medians(ceilings),
        "medians": {name: medians(rows) for name, rows in rounds.items()},
    }
    print(json.dumps(results, indent=1))
    if options.json:
        options.json.write_text(json.dumps(results | {"rounds": rounds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
