"""The runs of a drill: learn a script's sites, inject at one, and judge what came of it."""

from __future__ import annotations

import enum
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from collsafe._runtime.link_errors import link_error
from collsafe.cli.drill import in_rank
from collsafe.testing import _faults
from collsafe.testing._launch import server_for
from collsafe.testing._outcomes import FaultNotFired, Outcome, Outcomes
from collsafe.testing._run import Run
from collsafe.testing._specs import COLLECTIVE_KINDS, Spec

_SPARE_SECONDS = 3.0
_PATIENCES_UNTIL_FAULT = 10
"""How many times ``Drill.patience`` a run may take to reach the site of its fault."""
_SLOW_FAULT_SECONDS = 2
"""How long the fault ``slow`` sleeps if its spec does not say."""


class Result(enum.Enum):
    """How a case ended, from worst to best. The value is what the drill prints."""

    HUNG = "HUNG"
    CRASHED = "crashed"
    """No rank hung, but the ranks did not all go on, and did not all learn the cause."""
    NOT_FIRED = "never fired"
    ALL_RAISED = "all raised"
    WENT_ON = "skipped and went on"


@dataclass(frozen=True)
class Case:
    """One run of the script with faults, and how it ended."""

    specs: Sequence[Spec]
    result: Result
    outcomes: Outcomes
    why_not_fired: str | None = None
    """The message that tells the user why a fault did not fire."""
    had_nothing_to_spoil: bool = False
    """A fault such as ``nan`` did not fire, because no float passes through its site."""


class Drill:
    """Runs one script again and again. Call ``survey`` first."""

    def __init__(
        self, command: Sequence[str], world_size: int, patience: float | None, uses_mpi: bool
    ) -> None:
        self.command = command
        self.world_size = world_size
        self._given_patience = patience
        self._backend = "mpi" if uses_mpi else None  # With None, the script makes its own group.
        self._run_script = functools.partial(in_rank.run_script, command)
        self._healthy_seconds = 0.0
        self._steps_by_rank: list[dict[str, int]] = []
        """Maps each site that a rank reaches to the step to inject at: 1 if it recurs, else 0."""

    @property
    def patience(self) -> float:
        """The seconds after a fault at which a rank counts as hung.

        A script that skips the fault still has the rest of its run to do.
        """
        return self._given_patience or _SPARE_SECONDS + 2 * self._healthy_seconds

    def survey(self, limit_seconds: float) -> Outcomes:
        """Run the script with no fault, and learn its sites and how long it takes."""
        run = self._new_run(specs=[])

        def has_failed() -> bool:
            return any(rank.done and rank.outcome.status != "returned" for rank in run.ranks)

        with run.started(self._run_script, survey=True):
            began = time.monotonic()
            run.wait(limit_seconds, has_failed)
            self._healthy_seconds = time.monotonic() - began
        self._steps_by_rank = [rank.sites for rank in run.ranks]
        return run.outcomes

    def all_sites(self) -> list[str]:
        """The sites of the first and the last rank, without any that only repeat another."""
        steps = {**self._steps_by_rank[0], **self._steps_by_rank[-1]}
        kinds_with_names = {_kind_of(site) for site in steps if ":" in site}
        # A site's step is 1 if the site recurs, and otherwise 0.
        recurring_kinds = {_kind_of(site) for site, step in steps.items() if step}

        sites = []
        for site, step in steps.items():
            if site in kinds_with_names:
                continue  # For example, plain ``enter`` adds nothing to ``enter:step``.
            kind = _kind_of(site)
            if kind in COLLECTIVE_KINDS and not step and kind in recurring_kinds:
                continue  # Only step 0 has this collective, and that step is seldom typical.
            sites.append(site)
        return sites

    def default_sites(self) -> list[str]:
        """``all_sites``, with only a sample of the modules and collectives.

        A model can have hundreds of each. The middle module is kept, and the first and the last
        collective.
        """
        sites = self.all_sites()
        left_out: set[str] = set()

        modules = [site for site in sites if site.startswith("module:")]
        middle = len(modules) // 2
        left_out.update(modules[:middle], modules[middle + 1 :])

        for prefix in ("before_collective:", "after_collective:"):
            collectives = [site for site in sites if site.startswith(prefix)]
            left_out.update(collectives[1:-1])

        return [site for site in sites if site not in left_out]

    def ranks_to_try(self, site: str) -> list[int]:
        """The first rank and the last, leaving out either if it does not reach the site."""
        first_and_last = sorted({0, self.world_size - 1})
        return [rank for rank in first_and_last if site in self._steps_by_rank[rank]]

    def specs(self, fault: str, site: str) -> list[Spec]:
        """A spec for each of ``ranks_to_try``."""
        return [
            Spec(fault, site, rank, step=self._steps_by_rank[rank][site])
            for rank in self.ranks_to_try(site)
        ]

    def inject(self, specs: Sequence[Spec]) -> Case:
        """Run the script once with all these faults."""
        run = self._new_run(specs)
        run_script = self._run_script
        environment = {}
        seconds_to_end = self.patience
        if any(_hangs_for_ever(spec) for spec in specs):
            # A stuck rank is found only when a block's timeout runs out, and nobody would drill
            # for the default of 30 minutes, or for as long as the script itself allows.
            environment["COLLSAFE_TIMEOUT"] = str(self.patience)
            run_script = functools.partial(run_script, timeout_limit=self.patience)
            seconds_to_end += self.patience
        seconds_to_end += sum(_seconds_asleep(spec) for spec in specs)

        with run.started(run_script, environment):
            run.wait(_PATIENCES_UNTIL_FAULT * self.patience, lambda: run.fault_at is not None)
            run.wait(seconds_to_end, run.peers_done)

        try:
            run.check_faults_fired()
        except FaultNotFired as error:
            return Case(
                specs,
                Result.NOT_FIRED,
                run.outcomes,
                why_not_fired=str(error).partition("\n\n")[0],  # The table of outcomes follows.
                had_nothing_to_spoil=_had_nothing_to_spoil(run),
            )
        return Case(specs, _judge(run.outcomes), run.outcomes)

    def _new_run(self, specs: Sequence[Spec]) -> Run:
        server = server_for(self._backend, self.world_size)
        return Run(server, self.world_size, self._backend, specs)


def _kind_of(site: str) -> str:
    """The site's kind, such as ``module`` for ``module:transformer.h.1``."""
    return site.partition(":")[0]


def _hangs_for_ever(spec: Spec) -> bool:
    return _faults.find(spec.fault).name in ("hang", "gil_hang") and not spec.seconds


def _seconds_asleep(spec: Spec) -> float:
    """How long the fault makes its rank sleep, or 0 if it is not a sleep that ends."""
    if spec.seconds:
        return spec.seconds
    return _SLOW_FAULT_SECONDS if spec.fault == "slow" else 0


def _had_nothing_to_spoil(run: Run) -> bool:
    return any(spec not in rank.fired for rank in run.ranks for spec in rank.misfired)


def _judge(outcomes: Outcomes) -> Result:
    """The result of a case whose faults have all fired."""
    # A rank that the fault itself has hung or killed says nothing about the script.
    judged = [
        outcome
        for outcome in outcomes
        if not outcome._felled or outcome.status in ("returned", "raised")
    ]
    if not judged:
        return Result.CRASHED
    if any(outcome.status == "hung" for outcome in judged):
        return Result.HUNG
    if all(outcome.status == "returned" for outcome in judged):
        return Result.WENT_ON
    if all(_knows_the_cause(outcome) for outcome in judged):
        return Result.ALL_RAISED
    return Result.CRASHED


def _knows_the_cause(outcome: Outcome) -> bool:
    """Whether the rank raised an error that says more than that a connection broke."""
    if outcome.status != "raised":
        return False
    # Compare the name of torch's class, since a script on mpi4py is drilled without torch.
    has_lost_store = type(outcome.error).__name__ == "DistNetworkError"
    return not has_lost_store and link_error(outcome.error) is None
