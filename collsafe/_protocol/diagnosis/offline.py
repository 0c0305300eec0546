"""What a wait means when there is nobody to ask.

A rank has nobody to ask before its team has formed, and when the team's store is silent or gone. A
rank then has only its own answer to go by, and ends the job by itself.

Where a method returns ``Verdict | str``, a verdict ends the job, a string is a line to log, and ""
means that there is nothing to do.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from collsafe._protocol import timing
from collsafe._protocol.blame import diagnosed
from collsafe._protocol.diagnosis import lost_ranks, roll_calls
from collsafe._protocol.diagnosis.looks import Look, Reminder
from collsafe._protocol.diagnosis.roll import Roll, innermost_block
from collsafe._protocol.machine import StateMachine
from collsafe._protocol.messages import Answer, Cause, Fatal, Problem, State, Verdict
from collsafe._protocol.text import duration, name_ranks
from collsafe.errors import RankLostError, StallError

__protected__ = True


class Offline:
    """Judges one rank's waits without a roll call. ``own`` is always that rank's answer."""

    def __init__(self, machine: StateMachine) -> None:
        self._machine = machine
        self._reminder = Reminder()
        self._probed_at = -math.inf

    @staticmethod
    def is_waiting(look: Look, is_store_lost: bool = False) -> bool:
        """Whether the rank is known to need its peers.

        Otherwise it may be doing work of its own, a checkpoint perhaps, which needs nobody.
        """
        wait = look.wait
        if not look.is_watched or wait.state is State.RUNNING:
            return False
        needs_store = wait.state is State.EXIT or (wait.on_device and look.in_block)
        if is_store_lost and needs_store:
            return True
        if look.broken or wait.expiring:
            return True
        return look.still >= min(timing.FIRST_CALL, look.timeout or math.inf)

    def may_probe(self, now: float) -> bool:
        """Whether it is time to test the connections to missing ranks. If so, it counts as done."""
        if now - self._probed_at < timing.PROBE_INTERVAL:
            return False
        self._probed_at = now
        return True

    def missing(
        self,
        look: Look,
        own: Answer,
        ranks: Sequence[int],
        lost: Collection[int],
        where: str,
        warn_after: float,
    ) -> Verdict | str:
        """Judge a wait for ``ranks``, of which ``lost`` are known to be dead.

        ``where`` says what those ranks have failed to do. If ``ranks`` is empty, the wait is for
        the launcher.
        """
        if lost:
            cause = lost_ranks.lost(lost, hosts={}, evidence=f"the process has ended ({where})")
            return _lone_verdict(own, cause, "a rank is gone")

        who = name_ranks(ranks) if ranks else "the launcher"
        waited = duration(look.waited)
        has_group_timed_out = look.broken is not None and look.broken.timed_out
        if look.has_expired or has_group_timed_out:
            message = f"gave up after {waited} of waiting for {who} ({where})"
            cause = diagnosed(StallError, ranks or [own.rank], hosts={}, message=message)
            return _lone_verdict(own, cause, "a rank is stuck")
        if self._reminder.take(look.now, look.waited, warn_after):
            return f"rank {own.rank} has waited {waited} for {who} ({where})"
        return ""

    def host_left(self, own: Answer, farewell: Answer) -> Verdict | str:
        """Judge a wait after the rank that hosted the store has left, with this ``farewell``."""
        if own.path or own.broken:
            return _lone_verdict(own, lost_ranks.departed(farewell, [own]), "a rank has exited")
        # Outside blocks, the job ends only if the two answers prove that the wait is hopeless.
        answers = {own.rank: own, farewell.rank: farewell}
        roll = Roll(self._machine.ranks, own.rank, answers, hosts={}, took=0)
        finding = roll_calls.diagnose(roll, timeout=math.inf)
        if isinstance(finding, Fatal):
            return finding.verdict
        return ""

    @staticmethod
    def store_lost(own: Answer, reason: str, beside_it: Sequence[int], is_hosted: bool) -> Verdict:
        """The verdict when the store has gone without a farewell.

        ``beside_it`` are the ranks that must have gone with the store: the rank that hosts it if
        ``is_hosted``, or else the ranks on the store's machine.
        """
        if beside_it:
            store = "the store that it hosts" if is_hosted else "the store on their host"
            cause = lost_ranks.lost(beside_it, hosts={}, evidence=f"{store} is gone ({reason})")
            return _lone_verdict(own, cause, "a rank is gone")
        message = (
            f"rank {own.rank} lost the job's store ({reason}): its launcher or its host is gone"
        )
        cause = diagnosed(RankLostError, [own.rank], hosts={}, message=message)
        return _lone_verdict(own, cause, "the store is gone")


def launcher_gone(rank: int, host: str, name: str, pid: int) -> Verdict:
    """The verdict of a rank whose launcher has ended."""
    message = f"the launcher is gone: {name} (pid {pid}) has ended, and left rank {rank} behind"
    cause = diagnosed(RankLostError, [rank], {rank: host}, message)
    return Verdict(
        (cause,), problem=Problem("nothing would stop its ranks, or collect their status")
    )


def _lone_verdict(answer: Answer, diagnosis: Cause, problem: str) -> Verdict:
    """The verdict that one rank reaches alone: ``diagnosis``, and whatever it has raised itself."""
    return Verdict(
        causes=(diagnosis, *answer.causes), block=innermost_block(answer), problem=Problem(problem)
    )
