"""The protocol's model has the transitions of the real table, and spin finds no fault in it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from collsafe._protocol.machine import PHASES, Round, VoteRefused

DOCS = Path(__file__).parents[1] / "docs"
MODEL = DOCS / "protocol.pml"
MOVE = re.compile(r"move\(([A-Z]+), (\w+), ([A-Z]+)\)")


def rows(leaving_out=None):
    """Each transition of the state machine, as the names of a phase, an event and a phase."""
    transitions = set()
    for before, moves in PHASES.items():
        for event, after in moves.items():
            if event is leaving_out:
                continue
            event_name = event.name if isinstance(event, Round) else event.__name__
            transitions.add((before.name, event_name, after.name))
    return transitions


def test_the_model_has_the_rows_of_the_table():
    # The model is of ranks that share a store, where no vote is ever refused.
    assert set(MOVE.findall(MODEL.read_text())) == rows(leaving_out=VoteRefused)


def test_the_diagram_has_the_rows_of_the_table():
    arrows = re.findall(r"(\w+) --> (\w+): (\w+)", (DOCS / "architecture.md").read_text())
    assert {(before, event, after) for before, after, event in arrows} == rows()


@pytest.mark.skipif(
    not (shutil.which("spin") and shutil.which("gcc")), reason="it needs spin and gcc"
)
@pytest.mark.parametrize(
    ("flags", "told"),
    [
        pytest.param([], "errors: 0", marks=pytest.mark.slow),
        pytest.param(["-DIN_BOX"], "errors: 0", marks=pytest.mark.slow),
        (["-DWITHOUT_OBJECTION"], "errors: 1"),
        pytest.param(["-DIN_BOX", "-DWITHOUT_OBJECTION"], "errors: 1", marks=pytest.mark.slow),
        (["-DWITHOUT_READY"], "violated  !(filler"),
    ],
)
def test_the_model(flags, told, tmp_path):
    shutil.copy(MODEL, tmp_path)
    for command in (
        ["spin", *flags, "-a", MODEL.name],
        ["gcc", "-O1", "-w", "-DSAFETY", "pan.c"],
        ["./a.out", "-w24"],
    ):
        output = subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=250
        ).stdout
    assert told in output
    if told == "errors: 0":  # With a planted fault, the search ends where it finds that.
        assert "Search not completed" not in output
        assert "depth too small" not in output
        assert not re.search(r'state \d+, "phase\[me\] = ', output), "a transition is never taken"
