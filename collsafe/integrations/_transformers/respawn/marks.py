"""The marks of one run: leave one, vote on it, and go back to it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Protocol

from collsafe._recovery.exchange import add_up, team_of
from collsafe._respawn import notices
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.member import Member, Mode
from collsafe._torch.device import transfers
from collsafe.integrations._shared.options import Options
from collsafe.integrations._transformers.respawn.progress import GuardsMemory, Progress, Stage
from collsafe.integrations._transformers.respawn.reading import Reading, Trail


class Guard(GuardsMemory, Protocol):
    """What the cover needs of the trainer's guard."""

    options: Options

    def mark_checkpoint_place(self) -> None:
        """A rescue is to go back to here."""

    def update_switched_on(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the optimizer and the scheduler have no wrappers, even in a skipped step."""


@dataclass
class Mark:
    """A point at which a newcomer can take over."""

    trail: Trail
    stage: Stage
    began_at: float
    """When the training began, by the wall clock. Trainer reports its speed from that."""
    gradient_norm: Frozen | None = None
    """None unless the mark is an update. The stage is then that of just before the update."""

    @property
    def is_update(self) -> bool:
        return self.gradient_norm is not None


class Marks:
    """It also has what the other parts of the cover share."""

    progress: Progress
    """It is made once Trainer has set everything up."""

    def __init__(self, trainer: Any, guard: Guard, member: Member) -> None:
        self.trainer = trainer
        self.guard = guard
        self.member = member
        self.team = team_of(trainer.accelerator)
        self.reading = Reading(trainer, member)
        self.votes = False
        """Whether the ranks vote on marks. One that can leave no more of them must still vote."""
        self.latest: Mark | None = None
        """The latest that was confirmed."""
        self.began_at = 0.0
        self.must_compare = False
        """Whether a rank has been replaced, and the replicas have not been compared since."""

    @property
    def is_covering(self) -> bool:
        return self.votes and self.member.mode is not Mode.PLAIN

    def stop_covering(self, reason: str) -> None:
        if self.is_covering and self.member.close(reason):
            notices.cannot_help(reason)

    def vote(self, name: str) -> None:
        add_up(self.team, name, dict, self.guard.options.seconds, is_rare=True)

    def offer(self, gradient_norm: Frozen | None) -> None:
        member = self.member
        if not self.is_covering:
            return
        belongings = self.progress.belongings
        # A vote proves only that the host has come this far. The device may yet wait for the peer
        # that is about to be lost, and would then compute on garbage.
        if belongings.device is not None:
            transfers.await_stream(belongings.device)

        def confirm() -> None:
            self.latest = mark
            member.catch_up_seconds = mark.trail.seconds
            if mark.is_update and not self.must_compare:
                member.settle()

        try:
            stage = self.progress.take()
            mark = Mark(self.reading.trail, stage, self.began_at, gradient_norm)
            member.offer(mark, confirm, skips_vote=True)
        except Exception as error:
            if member.is_paused:
                raise
            self.stop_covering(f"the trainer's state cannot be copied ({error!r})")

    def put(self, mark: Mark) -> None:
        # Each rank has its own record of DDP's buckets, and so needs no broadcast.
        with self.member.in_mode(Mode.ALONE):
            self.progress.put(mark.stage)
