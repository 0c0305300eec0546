"""Inside a rank: count the visits to each site, and fire the faults that are due."""

from __future__ import annotations

import atexit
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, overload

from collsafe import _trace
from collsafe._runtime import launchers
from collsafe.testing import _faults, _names, _sites, _specs
from collsafe.testing._faults import Fault, NothingToSpoil, Shot
from collsafe.testing._messages import FaultFired, FaultMisfired, InjectorEvent, SiteReached
from collsafe.testing._specs import Spec

_T = TypeVar("_T")

Tell = Callable[[InjectorEvent], None]
"""Passes an event to whoever launched the rank."""

_injector: Injector | None = None
"""None unless a fault is armed in this process, or it runs a survey."""
_hidden_variables: dict[str, str] = {}


@overload
def site(name: str) -> None: ...
@overload
def site(name: str, value: _T) -> _T: ...
def site(name: str, value: Any = None) -> Any:
    """Mark a place where faults can be injected, as ``fault@name``.

    With no fault armed it does nothing. It returns ``value``, unless a fault such as ``nan``
    replaces it: ``loss = site("loss", loss)``.
    """
    _trace.first_use()  # This arms the faults in COLLSAFE_INJECT, if nothing has yet.
    if _injector is None:
        return value
    return _injector.visit(f"site:{_names.fold(name)}", value)


class ArmedFault(NamedTuple):
    """A spec that names this rank."""

    spec: Spec
    fault: Fault | None
    """If None, the fault is looked up at each visit, since the program may register it late."""


class Memory(Protocol):
    """Holds one value, and outlives the process."""

    def put(self, value: object) -> None: ...
    def get(self) -> Any: ...


class _Succession(NamedTuple):
    """What an injector needs in a rank whose process can be replaced."""

    memory: Memory
    is_alone: Callable[[], bool]
    """Whether the process only repeats what the rank has done before."""


_succession: _Succession | None = None


class Injector:
    """Fires each of one rank's faults once, when its site is reached at its step."""

    def __init__(self, armed: Sequence[ArmedFault], tell: Tell) -> None:
        self.unfired = dict(enumerate(armed))
        """Keyed by position, since the same spec may be given twice."""
        self.visit_counts: Counter[str] = Counter()
        self._tell = tell
        self.pid = os.getpid()
        self._has_taken_over = False

    def takes_part(self) -> bool:
        """Whether this process does the rank's work now. A forked loader worker never does."""
        if os.getpid() != self.pid or (_succession is not None and _succession.is_alone()):
            return False
        if _succession is not None and not self._has_taken_over:
            self._has_taken_over = True
            # The counts are those at the last fault, which has often been the predecessor's end.
            positions, counts = _succession.memory.get() or (list(self.unfired), {})
            self.unfired = {position: self.unfired[position] for position in positions}
            self.visit_counts.update(counts)
        return True

    def _remember(self) -> None:
        if _succession is not None:
            _succession.memory.put((list(self.unfired), dict(self.visit_counts)))

    def visit(self, name: str, value: Any = None, step: int | None = None) -> Any:
        """Note that the program has reached a site, and fire the faults that are due there.

        ``step`` defaults to the number of earlier visits. A site that counts steps in another way
        passes its own. Returns ``value``, or what the faults have put in its place.
        """
        if not self.takes_part():
            return value
        if step is None:
            step = self.visit_counts[name]
        # Report a site's first visit, and its visit at step 1. The drill injects at step 1 where
        # there is one, since step 0 is seldom typical.
        if name not in self.visit_counts or step == 1:
            self._tell(SiteReached(name, step))
        self.visit_counts[name] += 1

        for position, (spec, fault) in list(self.unfired.items()):
            if fault is None:
                fault = _faults.find(spec.fault)
            if spec.site != name or spec.step != step:
                continue
            # The fault is fired inline, since a helper's frame would lengthen each traceback.
            del self.unfired[position]
            self._remember()
            # Tell the launcher first, since the fault may be the last thing that this process does.
            self._tell(FaultFired(spec))
            try:
                replacement = fault.fire(Shot(str(spec), spec.seconds, value))
            except NothingToSpoil:
                self.unfired[position] = ArmedFault(spec, fault)
                self._remember()
                self._tell(FaultMisfired(spec))
                continue
            if replacement is not None:
                value = replacement
        return value


def arm(armed: Sequence[ArmedFault], tell: Tell, is_survey: bool = False) -> Injector:
    """Hook the sites that the specs name, or for a survey all of them. Nothing else is touched."""
    global _injector
    injector = Injector(armed, tell)
    if armed or is_survey:
        _injector = injector
        kinds = None if is_survey else {spec.site_kind for spec, _ in armed}
        _sites.install(injector.visit, kinds)
    return injector


def why_not_fired(spec: Spec, rank: int, sites_reached: Iterable[str], has_misfired: bool) -> str:
    """The message for a fault that never fired on a rank."""
    reached = list(sites_reached)
    if has_misfired:
        reason = "no floating-point value passes through that site."
    elif spec.site in reached:
        reason = f"it reached {spec.site}, but not at step {spec.step} (steps count from 0)."
    elif reached:
        reason = f"it never reached {spec.site}. {_names.suggest(spec.site, reached)}"
    else:
        reason = f"it never reached {spec.site}. The kinds of site are: {', '.join(_specs.SITES)}."
    return f"{spec} never fired on rank {rank}: {reason}"


def arm_from_environment() -> None:
    """Arm this rank's faults from ``COLLSAFE_INJECT``, in a process that no ``Run`` has started.

    No launcher checks that the faults fire, so the process itself exits with status 1 if a fault
    never does.
    """
    specs = _specs.from_environment()
    rank, world_size = _rank_and_world_size()
    misfired: set[Spec] = set()

    def note_misfire(event: InjectorEvent) -> None:
        if isinstance(event, FaultMisfired):
            misfired.add(event.spec)

    armed = [ArmedFault(spec, fault=None) for spec in specs if rank in spec.ranks(world_size)]
    injector = arm(armed, note_misfire)
    # Hide the specs from child processes, such as spawned loader workers. They import collsafe too,
    # but are not ranks.
    _hidden_variables["COLLSAFE_INJECT"] = os.environ.pop("COLLSAFE_INJECT")

    def fail_unless_all_fired() -> None:
        if not injector.takes_part() or not injector.unfired:
            return
        for spec, _ in injector.unfired.values():
            reason = why_not_fired(spec, rank, injector.visit_counts, spec in misfired)
            print(f"collsafe: {reason}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit hook has no other way to fail the run.

    atexit.register(fail_unless_all_fired)


def move_to_worker(memory: Memory, is_alone: Callable[[], bool]) -> None:
    """Have each fault fire once in all the processes that do this rank's work in turn."""
    global _succession
    _succession = _Succession(memory, is_alone)
    if _injector is not None:
        _injector.pid = os.getpid()


def pass_on_faults() -> None:
    """Put ``COLLSAFE_INJECT`` back, for the program that is about to take this process's place."""
    os.environ.update(_hidden_variables)


def _rank_and_world_size() -> tuple[int, int]:
    """Ask the process group if there is one already, and otherwise read a launcher's variables."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return launchers.presumed_place()
