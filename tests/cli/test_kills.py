"""`kill -9` at 100 seeded points of an `ask`: in its download, build, answer and history write.

After each, nothing half-made counts as ready, no stored chat is harmed, the next command works, and no process stays.
"""

import os
import random

import pytest

from tests.drawing import as_picture, sign
from tests.scripted.fixtures import ROOT, is_alive, vlmchat, wait_until
from vlmchat.chat.history import Chat, History, SavedTurn
from vlmchat.models import engines, store
from vlmchat.request import Turn

POINTS = {"pull": 95, "build": 40, "answer": 76, "history": 39}
"""How many points each stage has at least. `test_the_points_cover_their_stage` keeps these true."""
ANSWER = "You asked about 1 picture: What?"
OLD = (Turn.of("user", "Earlier?", (as_picture(sign("OLD", (64, 48))),)), Turn.of("assistant", "Yes."))


def cases():
    seeded = random.Random(9)
    for stage, count in POINTS.items():
        for index, number in enumerate(seeded.sample(range(1, count + 1), 25)):
            victim = seeded.choice(["command", "itself", "both"]) if stage in ("build", "answer") else "command"
            yield pytest.param(stage, number, victim, marks=[pytest.mark.slow] * (index > 0))


@pytest.fixture
def ask(scripted_unbuilt, hub, tmp_path, stage):
    """Runs `ask --save` with all that precedes the stage done. Gives the result and the lines of the trace."""
    sign("NEW", (64, 48)).save(tmp_path / "new.png")
    History().save(Chat(list(map(SavedTurn, OLD))))
    model = scripted_unbuilt.folder
    if stage == "pull":
        hub.publish(model := "acme/tiny", scripted_unbuilt.folder)
    elif stage != "build":
        scripted_unbuilt.install_engine()

    def ask(number=0, victim="command"):
        trace = tmp_path / "trace"
        killer = {
            "PYTHONPATH": f"{ROOT / 'tests/scripted/killer'}{os.pathsep}{os.environ['PYTHONPATH']}",
            "KILL_AT": f"{stage} {number} {victim}",
            "KILL_TRACE": str(trace),
        }
        result = vlmchat("ask", "-m", model, tmp_path / "new.png", "What?", "--save", env=killer)
        return result, trace.read_text().splitlines()

    return ask


@pytest.mark.slow
@pytest.mark.parametrize("stage", POINTS)
def test_the_points_cover_their_stage(ask, stage):
    result, trace = ask()
    assert result.returncode == 0
    assert POINTS[stage] <= sum(line.startswith("point") for line in trace) <= POINTS[stage] + 5


@pytest.mark.parametrize(("stage", "number", "victim"), list(cases()))
def test_a_kill_loses_nothing(ask, stage, number, victim):
    result, trace = ask(number, victim)
    assert result.returncode in (0, 1, -9) and (result.returncode != 0 or result.stdout == ANSWER + "\n")
    if result.returncode == 1:
        assert "SIGKILL" in result.stderr

    for model in store.installed():
        store.verify(model, lambda event: None)
    for engine in engines.installed():
        assert [(engine.folder / f"part{step}").read_text() for step in range(3)] == ["whole"] * 3

    result, trace = ask()
    assert (result.returncode, result.stdout) == (0, ANSWER + "\n"), result.stderr
    assert "kill" in trace
    *newer, oldest = (History().load(summary.id).turns for summary in History().list())
    assert oldest == OLD and len(newer) in (1, 2)
    assert all(ANSWER.startswith(answer.text) and question.pictures[0].rgb for question, answer in newer)
    pids = [int(line.split()[1]) for line in trace if line.startswith("process")]
    wait_until(lambda: not any(map(is_alive, pids)))
