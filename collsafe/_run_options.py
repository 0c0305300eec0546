"""The table of the options of ``collsafe run``. A new option is one more row.

Each has a flag and a variable, as ``--stop-on`` has ``COLLSAFE_STOP_ON``. The command turns flags
into variables, and that is how they reach the processes that it starts.

Every one of those processes loads this module as it starts. So it imports nothing that the
interpreter has not loaded already.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    Kind = Literal["SWITCH", "DURATION", "DIR", "ERRORS", "SIGNALS", "N"]


class RunOption:
    """One option.

    Attributes:
        name: As a keyword in Python.
        kind: What its value is. The help shows this word for the value.
        own_loop: The line that does the same in a loop of the user's own, with ``{}`` for the
            keyword and its value. An option that has such a line is passed on to ``guard``.
    """

    def __init__(self, name: str, kind: Kind, help: str, own_loop: str = "") -> None:
        self.name = name
        self.kind = kind
        self.help = help
        self.own_loop = own_loop
        self.is_list = kind in ("ERRORS", "SIGNALS")
        self.flag = "--" + name.replace("_", "-")
        self.variable = "COLLSAFE_" + name.upper()

    def text(self) -> str:
        """The variable's value. Empty if it is not set."""
        return os.environ.get(self.variable, "").strip()


RESPAWN = RunOption("respawn", "N", help="replace a rank that dies or is stuck, up to N times")
SPARE = RunOption("spare", "SWITCH", help="keep a process ready for --respawn beside each rank")

OPTIONS = (
    RunOption(
        "retry",
        "ERRORS",
        help="run a step again that fails on one of these errors, such as oom",
        own_loop="for attempt in collsafe.attempts(model, {}):",
    ),
    RunOption(
        "skip",
        "ERRORS",
        help="drop a step that fails on one of these errors, such as oom,nonfinite",
        own_loop="with collsafe.agreed(model, {}):",
    ),
    RunOption(
        "rescue",
        "SWITCH",
        help="write a checkpoint of the last update when the job has to end",
        own_loop='with collsafe.rescue(save, to="rescued"):',
    ),
    RunOption(
        "stop_on",
        "SIGNALS",
        help="write a checkpoint and stop on one of these signals, such as SIGTERM",
        own_loop="for batch in collsafe.together(loader, {}):",
    ),
    RunOption(
        "keep",
        "DIR",
        help="save the batch of a step that fails in this folder, for collsafe.replay",
        own_loop="with collsafe.agreed(model, {}) as step: step.note(batch)",
    ),
    RESPAWN,
    SPARE,
    RunOption("journal", "DIR", help="record every incident in this folder"),
    RunOption("timeout", "DURATION", help="how long ranks may wait without progress"),
    RunOption("strict", "SWITCH", help="compare each collective with the peers' before it runs"),
)

FOR_GUARD = tuple(option for option in OPTIONS if option.own_loop)
