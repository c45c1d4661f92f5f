"""How well each field's confidence finds the wrong fields, on SROIE's receipts (ICDAR 2019).

FOLDER holds the pictures and a questions.jsonl, with the `file`, `kind` (company, date or total) and `answer` of each.
"""

import argparse
import asyncio
import json
import random
import re
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from vlmchat.chat import schema
from vlmchat.chat.defaults import default_choice
from vlmchat.chat.reply import Reply
from vlmchat.chat.service import ChatService
from vlmchat.events import TokenLogprob
from vlmchat.models import catalogue
from vlmchat.pictures import load
from vlmchat.request import Request, Sampling, Turn

QUESTION = "Read this receipt. What are the name of the company, the date and the total amount?"
FIELDS = "company, date, total float"

Scored = list[tuple[float, bool]]
"""Each field's confidence, and whether it is wrong."""


def is_right(kind: str, value: object, label: str) -> bool:
    """A total is the label's number. Text holds the label, apart from letter case, blanks and punctuation."""
    if kind == "total":
        number = re.search(r"-?\d*\.?\d+", label.replace(",", ""))
        return bool(number) and value == float(number[0])
    return value is not None and re.sub(r"\W", "", label.lower()) in re.sub(r"\W", "", str(value).lower())


def auroc(scored: Scored) -> float:
    """The chance that a wrong field is less sure than a right one. A tie counts half."""
    pairs = [(low < high) + (low == high) / 2 for low, wrong in scored if wrong for high, bad in scored if not bad]
    return sum(pairs) / len(pairs) if pairs else float("nan")


def summary(name: str, receipts: list[Scored]) -> str:
    """The interval comes from drawing whole receipts again, since a receipt's fields fail together."""
    chance, scored = random.Random(0), [field for receipt in receipts for field in receipt]
    chance.shuffle(scored)
    scored.sort(key=lambda field: field[0])
    wrong, fifth = sum(bad for _, bad in scored), round(len(scored) / 5)
    found = sum(bad for _, bad in scored[:fifth])
    draws = [auroc([field for each in chance.choices(receipts, k=len(receipts)) for field in each]) for _ in range(200)]
    draws = sorted(draw for draw in draws if draw == draw) or [float("nan")]
    share = f"{found / wrong:.0%} | {min(fifth, wrong) / wrong:.0%}" if wrong else "- | -"
    interval = f"{draws[len(draws) // 40]:.2f} to {draws[-1 - len(draws) // 40]:.2f}"
    return f"| {name} | {len(scored)} | {wrong} | {share} | {auroc(scored):.2f} | {interval} |"


async def read(files: list[Path], fields: dict, options: argparse.Namespace) -> None:
    """Appends each answer, with its tokens, to `--answers`."""
    choice = default_choice(model=options.model, backend=options.backend)
    waiting, sampling = iter(files), Sampling(temperature=0)

    async def lane(service: ChatService) -> None:
        for file in waiting:
            turn = Turn.of("user", QUESTION, (await asyncio.to_thread(load.load, file)).pictures)
            request = schema.with_logprobs(Request((turn,), detail=options.detail, sampling=sampling, schema=fields))
            reply, error = Reply(), ""
            try:
                async for event in service.answer(choice, request, background=True):
                    reply.add(event)
            except schema.UnfitAnswerError as failure:
                error = failure.cause
            tokens = [asdict(token) for token in reply.tokens]
            with options.answers.open("a") as out:
                print(json.dumps({"file": file.name, "text": reply.text, "error": error, "tokens": tokens}), file=out)

    async with ChatService() as service:
        await asyncio.gather(*(lane(service) for _ in range(options.jobs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("answers", type=Path, help="a .jsonl file for this model and detail; a later run goes on in it")
    parser.add_argument("--model", default=catalogue.STARTER)
    parser.add_argument("--backend")
    parser.add_argument("--detail", default="auto")
    parser.add_argument("--receipts", type=int, help="only the first so many")
    parser.add_argument("--jobs", type=int, default=16)
    options = parser.parse_args()
    labels = defaultdict(dict)
    for question in map(json.loads, (options.folder / "questions.jsonl").read_text().splitlines()):
        labels[question["file"]][question["kind"]] = question["answer"]
    names, fields = list(labels)[: options.receipts], schema.read(FIELDS)
    options.answers.touch()

    def answers() -> dict[str, dict]:
        return {each["file"]: each for each in map(json.loads, options.answers.read_text().splitlines())}

    if missing := [options.folder / name for name in names if name not in answers()]:
        asyncio.run(read(missing, fields, options))
    stored, receipts, marked = answers(), [], 0
    failed = [name for name in names if stored[name]["error"]]
    for name in names:
        if name in failed:  # `review` lists it first, and every field has to be typed.
            receipts.append(dict.fromkeys(labels[name], (0.0, True)))
            continue
        text, tokens = stored[name]["text"], [TokenLogprob(**token) for token in stored[name]["tokens"]]
        data, assessed = json.loads(text), schema.assess(fields, text, tokens)
        confidence, marked = assessed["confidence"], marked + ("marks" in assessed)
        receipts.append({key: (confidence[key], not is_right(key, data[key], it)) for key, it in labels[name].items()})
    print(f"{options.model}, --detail {options.detail}: {len(names)} receipts, {len(failed)} failed, {marked} marked")
    print("| Field | Count | Wrong | Of those, in the least sure fifth | At best | AUROC | 95% interval |")
    print("|---" * 7 + "|")
    print(summary("all", [list(receipt.values()) for receipt in receipts]))
    for kind in fields["required"]:
        print(summary(kind, [[receipt[kind]] for receipt in receipts if kind in receipt]))


if __name__ == "__main__":
    main()
