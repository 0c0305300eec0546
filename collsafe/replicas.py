"""``check_replicas``: whether the parameters that must be equal on several ranks still are.

A parameter's *holders* are the ranks that each have a copy of it. Each rank takes a fingerprint of
each of its parameters. For each set of holders, it tells the other ranks one digest of those
fingerprints. If the digests of one set differ, the ranks find the first parameter that differs by
bisection. So no exchange grows with the number of parameters.

The ranks tell each other things through ``add_up``, whose result has every key that any rank gave.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import json
import socket
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from collsafe import _settings
from collsafe._protocol import exceptions
from collsafe._protocol.camps import camps_by, diverged
from collsafe._protocol.messages import Problem, Verdict
from collsafe._protocol.sums import Key
from collsafe._protocol.text import name_ranks
from collsafe._recovery.exchange import add_up, team_of
from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._runtime.team import Team
from collsafe._step import targets, tracked_step
from collsafe._step.inventory import ignored
from collsafe._step.restore.part import roots_of

_Fingerprints = Mapping[tuple[int, ...], Sequence[tuple[str, int, bool]]]
"""For each set of holders: this rank's ``replicas.Entry`` for each tensor, in order."""

_BLOCK_NAME = "check_replicas()"
_COUNT_KEY = 0
"""The key under which the ranks add up their numbers of parameters. All other keys are strings."""
_MAX_CAMPS_NAMED = 4
_HINT = (
    "look for a gradient that is not reduced, an update on some ranks only, or ranks that began "
    "with different weights. If there is none, suspect the hardware. If it is meant to differ, "
    "pass it in ignore="
)
_ORDER_HINT = (
    "DDP pairs tensors by their position, and so mixes these up. Look for a loop over a set where "
    "the model is built, and sort it"
)

_warned_modules: weakref.WeakSet[Any] = weakref.WeakSet()


def check_replicas(target: object, *, ignore: Iterable[object] | object = ()) -> None:
    """Raise ``DivergenceError`` on all ranks if parameters that should be equal on several ranks
    are not.

    Every rank of ``target`` must call it, between steps. One flipped bit is enough. The ranks
    exchange fingerprints, and use no training group. If nothing is replicated, it warns once.

    Args:
        target: A module (plain, DDP or FSDP), a list of modules, an Accelerator or a
            DeepSpeedEngine. All parameters of a plain module are taken to be replicas.
        ignore: Modules and tensors that may differ.

    Raises:
        DivergenceError: The error names the first parameter that differs, and the ranks in the
            minority. It is not ``recoverable``.
    """
    team = team_of(target)
    ignored_ids = ignored.ids_of(ignored.checked(ignore))
    if _settings.latest.disable:
        return
    _, parts = targets.resolve(target)
    roots = roots_of(parts)
    if not roots:
        raise TypeError(
            f"check_replicas takes the model, or what has prepared it, not {type(target).__name__}."
        )

    # This imports torch, and ``import collsafe`` must stay light.
    from collsafe._step.inventory import replicas

    comparer = _Comparer(
        team, functools.partial(replicas.of_parameters, roots, team.ranks, ignored_ids)
    )
    comparison = comparer.compare()

    tracked_step.note_drift(roots, have_drifted=bool(comparison.holders_apart))

    if comparison.holders_apart:
        raise exceptions.build(comparer.blame_first_difference(comparison.parameter_count))
    if not comparison.parameter_count:
        _warn_of_nothing_to_compare(team, roots[0])


class _Comparison(NamedTuple):
    """What all ranks know after one exchange."""

    holders_apart: set[str]
    """The digest of each set of holders that do not all have the same parameters."""
    parameter_count: int
    """How many replicated parameters the ranks have, added up over the ranks."""


class _Comparer:
    """One rank's side of one check. Every rank must call the same methods in the same order."""

    def __init__(self, team: Team, take_fingerprints: Callable[[], _Fingerprints]) -> None:
        self._team = team
        # First called inside an exchange, so that an error in it reaches every rank.
        self._fingerprints = functools.cache(take_fingerprints)

    def compare(self, count: int | None = None) -> _Comparison:
        """Compare the first ``count`` parameters of each set of holders, or all of them."""
        sums = add_up(self._team, _BLOCK_NAME, functools.partial(self._digests, count))
        parameter_count = int(sums.pop(_COUNT_KEY).total)
        # Holders that agree have all given the same key.
        versions = Counter(str(key).split()[0] for key in sums)
        holders_apart = {holders for holders, number in versions.items() if number > 1}
        return _Comparison(holders_apart, parameter_count)

    @calls_users_code
    def _digests(self, count: int | None) -> dict[Key, float]:
        """What this rank gives in ``compare``: a key ``"HOLDERS PARAMETERS"`` for each set."""
        values: dict[Key, float] = {}
        parameter_count = 0
        for holders, parameters in self._fingerprints().items():
            values[f"{_digest(holders)} {_digest(parameters[:count])}"] = 1.0
            parameter_count += len(parameters)
        values[_COUNT_KEY] = float(parameter_count)
        return values

    def blame_first_difference(self, parameter_count: int) -> Verdict:
        """The verdict on the first parameter that differs. There must be one."""

        def differs_up_to(index: int) -> bool:
            return bool(self.compare(index + 1).holders_apart)

        index = bisect.bisect_left(range(parameter_count), True, key=differs_up_to)
        holders_digest = min(self.compare(index + 1).holders_apart)
        return _verdict(self._gather_copies(holders_digest, index))

    def _gather_copies(self, holders_digest: str, index: int) -> list[_Copy]:
        """Each copy of parameter number ``index`` in one set of holders, in rank order."""
        values: dict[Key, float] = {}
        for holders, parameters in self._fingerprints().items():
            if _digest(holders) == holders_digest:
                entry = parameters[index] if index < len(parameters) else ("", 0, False)
                names = _digest(sorted(name for name, _, _ in parameters))
                copy = _Copy(self._team.rank, socket.gethostname(), names, *entry)
                values[json.dumps(copy)] = 1.0
        sums = add_up(self._team, _BLOCK_NAME, lambda: values)
        return sorted(_Copy(*json.loads(str(key))) for key in sums)


class _Copy(NamedTuple):
    """One rank's copy of a parameter."""

    rank: int
    host: str
    all_names: str
    """A digest of the names of all tensors with these holders, in whatever order."""
    name: str
    """Empty if this rank has fewer parameters than its peers, and so lacks this one."""
    fingerprint: int
    is_buffer: bool

    @property
    def description(self) -> str:
        return f"the {'buffer' if self.is_buffer else 'parameter'} `{self.name}`"


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _verdict(copies: list[_Copy]) -> Verdict:
    """Blame the ranks whose copy differs from the majority's, or all if there is no majority."""
    first = next(copy for copy in copies if copy.name)
    renamed = next((copy for copy in copies if copy.name != first.name), None)
    # A camp is the ranks that have equal copies. The largest comes first.
    camps = camps_by({copy.rank: (copy.name, copy.fingerprint) for copy in copies})

    hint = _HINT
    if renamed is not None and renamed.all_names == first.all_names:
        message = (
            f"the ranks have their tensors in different orders: where rank {first.rank} has "
            f"{first.description}, rank {renamed.rank} has {renamed.description}"
        )
        hint = _ORDER_HINT
    elif len(camps[0]) > len(camps[1]):
        minority = name_ranks(rank for camp in camps[1:] for rank in camp)
        majority = name_ranks(camps[0])
        message = f"{first.description} on {minority} differs from that on {majority}"
    else:
        sides = " against ".join(name_ranks(camp) for camp in camps[:_MAX_CAMPS_NAMED])
        if len(camps) > _MAX_CAMPS_NAMED:
            sides += " and others"
        message = f"{first.description} differs, and no side has a majority: {sides}"

    hosts = {copy.rank: copy.host for copy in copies}
    cause = diverged(camps, hosts, message, hint=hint)
    return Verdict((cause,), problem=Problem("the replicas have come apart"))


def _warn_of_nothing_to_compare(team: Team, module: object) -> None:
    """Warn on the team's first rank, once for each module."""
    if team.rank != team.ranks[0] or module in _warned_modules:
        return
    _warned_modules.add(module)
    if len(team.ranks) == 1:
        reason = "there is only one rank"
    else:
        reason = "each parameter is sharded or ignored"
    _settings.log.warning(
        "collsafe: check_replicas has nothing to compare, since %s. This is reported once.", reason
    )
