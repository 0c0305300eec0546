"""*Replicas*: tensors that must be equal on several ranks, which are called their *holders*.

The adapters and the meshes of DTensors say which those are. The list has two uses:

- After a discarded step, the ranks compare the replicas that a stand-in's filler may have reached.
- ``check_replicas`` compares all replicated parameters of a target.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import math
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from collsafe._frameworks import registry
from collsafe._frameworks.interface import Copy, Framework
from collsafe._protocol.messages import Print
from collsafe._step.inventory import groups, inventory, wrappers
from collsafe._step.inventory.fingerprints import fingerprints
from collsafe._step.inventory.purposes import plain_path
from collsafe._torch import survey

__protected__ = True

_MAX_PRINTS = 4096
"""Roughly how many fingerprints all ranks send together.

With more tensors than that, those whose names sort next to each other share a fingerprint.
"""
_MAX_NAME_LENGTH = 300

meant_to_differ: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Wrappers that have taken an update without averaging, as in local SGD."""


class Replica(NamedTuple):
    """This rank's copy of a tensor that must be equal on all of its holders."""

    holders: tuple[int, ...]
    name: str
    tensor: torch.Tensor
    values: torch.Tensor
    """What is compared: the tensor, or the part of it that the holders share."""
    shard_count: int = 1
    """How many sets of holders there are, each with another shard of the tensor."""
    key: str = ""
    """Tells this replica from others with the same holders, where the name may not."""


def _of_copies(copies: Iterable[Copy], prefix: str) -> Iterator[Replica]:
    ranks_of = functools.cache(groups.ranks_of)
    for copy in copies:
        values = copy.weight if copy.values is None else copy.values
        yield Replica(ranks_of(copy.group), prefix + copy.name, copy.weight, values)


def _of_dtensors(named_weights: Iterable[tuple[str, Any]], prefix: str) -> Iterator[Replica]:
    """A replica for each DTensor among the weights, even if this rank is its only holder."""
    for name, weight in named_weights:
        if hasattr(weight, "placements"):
            holders = _holders_of_dtensor(weight)
            shard_count = weight.device_mesh.size() // max(1, len(holders))
            yield Replica(holders, prefix + name, weight, weight, shard_count)


def _holders_of_dtensor(tensor: Any) -> tuple[int, ...]:
    """The ranks that hold the same part of the DTensor as this rank."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return ()
    selection = []
    for position, placement in zip(coordinate, tensor.placements, strict=True):
        selection.append(slice(None) if placement.is_replicate() else position)
    return tuple(sorted(tensor.device_mesh.mesh[tuple(selection)].flatten().tolist()))


# After a discarded step


def at_risk(roots: Iterable[nn.Module], synced_buffers: Container[int] = ()) -> Iterator[Replica]:
    """The replicas under the roots that the ranks compare after a failure.

    ``synced_buffers`` are the ids of buffers that a wrapper has made equal, and that are thought
    not to have changed since.
    """
    seen_ids: set[int] = set()
    for root in roots:
        for path, module in root.named_modules(prefix=type(root).__name__):
            if id(module) in seen_ids:
                continue
            seen_ids.add(id(module))
            adapter = registry.find_adapter(module)
            if adapter is not None:
                yield from _at_risk_in_wrapper(adapter, synced_buffers)
            for replica in _of_dtensors(module._parameters.items(), f"the parameter {path}."):
                if len(replica.holders) > 1:
                    yield replica


def _at_risk_in_wrapper(adapter: Framework, synced_buffers: Container[int]) -> Iterator[Replica]:
    if not adapter.is_compared_after_failure() or adapter.wrapper in meant_to_differ:
        return
    model_name = adapter.model_name()
    yield from _of_copies(adapter.copies(), f"the parameter {model_name}.")
    buffers = [copy for copy in adapter.buffer_copies() if id(copy.weight) in synced_buffers]
    yield from _of_copies(buffers, f"the buffer {model_name}.")


def at_risk_in_process(roots: list[nn.Module]) -> list[Replica]:
    """The replicas of the roots and of all wrappers, for a block that has not tracked what ran."""
    inventory.install()
    inside_ids = {id(module) for root in roots for module in root.modules()}
    if any(id(wrapper) not in inside_ids for wrapper in wrappers.outermost()):
        # Free the wrappers that the program has dropped, whose state is of no concern.
        gc.collect()
    return list(at_risk([*roots, *wrappers.outermost()]))


def prints(replicas: Iterable[Replica]) -> Iterator[Print]:
    """Fingerprints to send. Ranks compare those with the same key."""
    replicas = list(replicas)
    values = fingerprints([replica.values for replica in replicas])
    by_holders: dict[tuple[str, int], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for replica, value in zip(replicas, values, strict=True):
        label = f"{replica.holders} {replica.key}".rstrip()
        by_holders[label, replica.shard_count][replica.name].append(value)

    for (label, shard_count), values_by_name in by_holders.items():
        rows = sorted(values_by_name.items())
        rows_per_print = math.ceil(len(rows) / max(1, _MAX_PRINTS // shard_count))
        for start in range(0, len(rows), rows_per_print):
            yield _print_of(label, rows[start : start + rows_per_print])


def _print_of(holders_label: str, rows: list[tuple[str, list[int]]]) -> Print:
    """One print for several names, each with the fingerprints of the tensors that bear it."""
    contents = [(name, len(values)) for name, values in rows]
    key = hashlib.blake2b(repr((holders_label, contents)).encode(), digest_size=6).hexdigest()
    name = rows[0][0]
    if len(rows) > 1:
        name += f" or one of the next {len(rows) - 1} by name"
    # The fingerprints of tensors with one name are added up, since their order is not known.
    value = hash(tuple(sum(values) for _, values in rows))
    return Print(key, name[:_MAX_NAME_LENGTH], value)


# For check_replicas


class Entry(NamedTuple):
    """What the holders of a parameter or a buffer compare."""

    name: str
    fingerprint: int
    is_buffer: bool = False


def of_parameters(
    roots: Sequence[nn.Module], team_ranks: tuple[int, ...], ignored_ids: Container[int]
) -> dict[tuple[int, ...], list[Entry]]:
    """By their holders in the team: the parameters and then the synced buffers, in order."""
    inventory.install()
    in_team = functools.cache(lambda holders: tuple(sorted({*holders} & {*team_ranks})))
    replicas = []
    for root in roots:
        for replica in _parameters_under(root, team_ranks):
            if len(in_team(replica.holders)) > 1 and id(replica.tensor) not in ignored_ids:
                replicas.append(replica)

    values = fingerprints([replica.values for replica in replicas])
    by_holders = defaultdict(list)
    for replica, value in zip(replicas, values, strict=True):
        by_holders[in_team(replica.holders)].append(Entry(plain_path(replica.name), value))

    # Buffers may differ between steps. Only their order must not.
    for adapter in wrappers.adapters_for(roots):
        for buffer in _of_copies(synced_buffers(adapter), ""):
            entries = by_holders.get(in_team(buffer.holders))
            if entries and id(buffer.tensor) not in ignored_ids:
                entries.append(Entry(plain_path(buffer.name), 0, is_buffer=True))
    return by_holders


def synced_buffers(adapter: Framework) -> Iterable[Copy]:
    """The buffers that the wrapper overwrites with another rank's, pairing them by position."""
    return adapter.buffer_copies() if getattr(adapter.wrapper, "broadcast_buffers", False) else ()


def has_synced_buffers(adapter: Framework) -> bool:
    return any(True for _ in synced_buffers(adapter))


def holders_by_id(
    adapters: Iterable[Framework], weights: Iterable[torch.Tensor]
) -> dict[int, tuple[int, ...]]:
    """By the id of each weight that a wrapper or a mesh knows of: the ranks with a copy of it."""
    found = list(_of_dtensors((("", weight) for weight in weights), ""))
    for adapter in adapters:
        found += _of_copies(adapter.copies(), "")
    return {id(replica.tensor): replica.holders for replica in found}


def _parameters_under(root: nn.Module, team_ranks: tuple[int, ...]) -> Iterator[Replica]:
    adapters = wrappers.adapters_for([root])
    prefixes = {id(module): f"{path}." for path, module in root.named_modules() if path}
    for adapter in adapters:
        yield from _of_copies(adapter.copies(), prefixes.get(id(adapter.wrapper), ""))
    dtensors = list(_of_dtensors(root.named_parameters(), ""))
    yield from dtensors
    if adapters or dtensors:
        return

    # A plain module is taken to be the same on the whole team.
    for name, weight in root.named_parameters():
        if not survey.is_emptied(weight):
            yield Replica(team_ranks, name, weight, weight)
