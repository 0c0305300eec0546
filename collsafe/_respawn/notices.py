"""What the log and the journal say of replacements."""

from __future__ import annotations

import functools
import socket
import time
from dataclasses import dataclass, field

from collsafe._protocol import report
from collsafe._protocol.messages import Verdict
from collsafe._protocol.text import printable
from collsafe._runtime import journal
from collsafe._settings import log

__protected__ = True


def cannot_help(reason: str) -> None:
    """Call it on one rank."""
    log.warning(
        "collsafe: --respawn cannot help: a rank that dies will end the job, since %s.",
        printable(reason),
    )


@functools.cache  # So that it warns once for each reason.
def has_gap(reason: str) -> None:
    """Call it on one rank."""
    log.warning(
        "collsafe: --respawn cannot help in a part of the loop: a rank that dies between there "
        "and the next step will end the job, since %s. This is reported once.",
        reason,
    )


def left_early(batch_index: int) -> None:
    log.warning(
        "collsafe: the loop over steps was left in the step that lost a rank, so the batches from "
        "%d on were not trained on. After the step's block, write: if step.error: continue",
        batch_index,
    )


@dataclass
class Arrival:
    """A newcomer's account of itself. It is told once its replicas have been compared."""

    rank: int
    loss: Verdict
    died_at: float
    donor: int = -1
    caveats: list[str] = field(default_factory=list)
    """Each is a clause on something that may differ from a run without the loss."""

    def tell(self, batch_index: int) -> None:
        seconds = time.monotonic() - self.died_at
        text = (
            f"rank {self.rank} has been replaced in {seconds:.1f} s, with the model of rank "
            f"{self.donor}. Training goes on with batch {batch_index}."
        )
        if self.caveats:
            text += (
                " The run may differ from an undisturbed one, since "
                f"{', and since '.join(self.caveats)}."
            )
        log.warning("collsafe: %s", text)
        if journal.is_on():
            journal.record(
                "replacement",
                {self.rank: socket.gethostname()},
                cause=self.loss.causes[0].type_name,
                message=f"{report.headline(self.loss)}. Then {text}",
                seconds_lost=round(seconds, 3),
                donor=self.donor,
                caveats=self.caveats,
            )
