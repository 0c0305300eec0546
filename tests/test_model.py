"""The models have the transitions of the real tables, and spin finds no fault in them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from collsafe._protocol.machine import PHASES, Round, VoteRefused
from collsafe._protocol.membership import PRESENCES

DOCS = Path(__file__).parents[1] / "docs"
MODEL = DOCS / "protocol.pml"
MEMBERSHIP = DOCS / "membership.pml"
MOVE = re.compile(r"move\(([A-Z]+), (\w+), ([A-Z]+)\)")
ARROW = re.compile(r"(\w+) --> (\w+): (\w+)")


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


def diagrams():
    """The arrows of each state diagram on the page, in the form of ``rows``."""
    page = (DOCS / "architecture.md").read_text()
    return [
        {(before, event, after) for before, after, event in ARROW.findall(diagram)}
        for diagram in re.findall(r"stateDiagram-v2(.*?)```", page, re.DOTALL)
    ]


def presence_rows():
    return {
        (before.name, change.name, after.name)
        for before, moves in PRESENCES.items()
        for change, after in moves.items()
    }


def test_the_model_of_the_membership_has_the_rows_of_its_table():
    assert set(MOVE.findall(MEMBERSHIP.read_text())) == presence_rows()


def test_the_diagrams_have_the_rows_of_the_tables():
    assert diagrams() == [rows(), presence_rows()]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.skipif(
    not (shutil.which("spin") and shutil.which("gcc")), reason="it needs spin and gcc"
)
@pytest.mark.parametrize(
    ("model", "flags", "told"),
    [
        slow(MODEL, [], "errors: 0"),
        slow(MODEL, ["-DIN_BOX"], "errors: 0"),
        (MODEL, ["-DWITHOUT_OBJECTION"], "errors: 1"),
        slow(MODEL, ["-DIN_BOX", "-DWITHOUT_OBJECTION"], "errors: 1"),
        (MODEL, ["-DWITHOUT_READY"], "violated  !(filler"),
        slow(MEMBERSHIP, [], "errors: 0"),
        slow(MEMBERSHIP, ["-DBUDGET=1"], "errors: 0"),
        slow(MEMBERSHIP, ["-DWITHOUT_OUTCOME"], "assertion violated"),
        slow(MEMBERSHIP, ["-DWITHOUT_SUPERVISORS_REFUSAL"], "invalid end state (at depth"),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else "".join(value),
)
def test_the_model(model, flags, told, tmp_path):
    shutil.copy(model, tmp_path)
    for command in (
        ["spin", *flags, "-a", model.name],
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
        never_taken = re.search(r'state \d+, "(phase\[me\]|presence) = ', output)
        assert not never_taken, "a transition is never taken"
