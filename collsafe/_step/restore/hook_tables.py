"""The hooks on modules, weights and optimizers, which a step may add or remove.

torch numbers all hooks in the order in which they are registered. So the numbers show which hooks
a step has added, and only the few tables that hold any need a copy.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from collsafe._frameworks import registry
from collsafe._step.inventory import inventory
from collsafe._step.inventory.register import alive
from collsafe._step.restore.attribute_layout import CALL_HOOKS, AttributeLayout
from collsafe._step.restore.change import Change, is_same_table, refill

__protected__ = True

_Table = dict[int, Any]

_MODULE_TABLES = (
    *CALL_HOOKS,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_WEIGHT_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_OPTIMIZER_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

_SELF_MANAGED = ("collsafe.", "torch.distributed.", *registry.package_prefixes())
"""The packages that keep track of their own hooks, in places that no rollback reaches."""


class _Search(NamedTuple):
    """Which modules and weights have hooks. No others can get one until ``next_id`` rises."""

    next_id: int
    weight_ids: list[int]
    module_positions: set[int]
    weight_positions: set[int]


_searches: weakref.WeakKeyDictionary[AttributeLayout, _Search] = weakref.WeakKeyDictionary()


def _positions_with_hooks(
    owners: Sequence[object], names: Sequence[str], getter: Any = operator.attrgetter
) -> set[int]:
    positions: set[int] = set()
    for name in names:
        if any(map(getter(name), owners)):
            positions.update(itertools.compress(itertools.count(), map(getter(name), owners)))
    return positions


class SavedHooks:
    """The hooks of some modules, of their weights and of all optimizers, at one moment."""

    def __init__(
        self,
        layout: AttributeLayout,
        modules: Sequence[nn.Module],
        attributes: list[dict[str, Any]],
        weights: Sequence[torch.Tensor],
        weight_ids: list[int],
    ) -> None:
        """``modules`` are those with ``Outline.is_usual``. ``attributes`` has their ``vars``."""
        self._layout = layout
        self._first_id = RemovableHandle.next_id
        self._copies: dict[tuple[int, str], _Table] = {}
        """By the owner's id and the table's name."""
        self._tables: dict[tuple[int, str], _Table] = {}
        """The tables that were copied, under the same keys."""

        with torch._C.DisableTorchFunction():
            search = _searches.get(layout)
            if search is None or (search.next_id, search.weight_ids) != (
                self._first_id,
                weight_ids,
            ):
                search = _searches[layout] = _Search(
                    self._first_id,
                    weight_ids,
                    _positions_with_hooks(attributes, CALL_HOOKS, operator.itemgetter),
                    _positions_with_hooks(weights, _WEIGHT_TABLES),
                )
            self._save(list(map(modules.__getitem__, search.module_positions)), _MODULE_TABLES)
            self._save(list(map(weights.__getitem__, search.weight_positions)), _WEIGHT_TABLES)
        self._save(list(inventory.optimizers), _OPTIMIZER_TABLES)

    def _save(self, owners: Sequence[object], names: Sequence[str]) -> None:
        if not owners:
            return
        # ZeRO 3 has hooks on every module, so this stays in C.
        tables: list[Any] = list(
            itertools.starmap(getattr, itertools.product(owners, names, [None]))
        )
        keys = itertools.product(map(id, owners), names)
        filled = dict(itertools.compress(zip(keys, tables, strict=True), tables))
        self._tables.update(filled)
        self._copies.update(zip(filled, map(dict, filled.values()), strict=True))

    def changes(self) -> list[Change]:
        new_ids = range(self._first_id, RemovableHandle.next_id)
        if not new_ids and all(map(is_same_table, self._tables.values(), self._copies.values())):
            return []
        weights = inventory.parameters_in(alive(self._layout.references)) + inventory.loose()
        modules = alive(map(self._layout.references.__getitem__, self._layout.usual_positions))
        with torch._C.DisableTorchFunction():
            modules = list(filter(self._is_followed, self._with_hooks(modules, _MODULE_TABLES)))
            weights = self._with_hooks(weights, _WEIGHT_TABLES)
            return [
                *self._changes_of(modules, _MODULE_TABLES, new_ids),
                *self._changes_of(weights, _WEIGHT_TABLES, new_ids),
                *self._changes_of(list(inventory.optimizers), _OPTIMIZER_TABLES, new_ids),
            ]

    def _with_hooks(self, owners: list[Any], names: Sequence[str]) -> list[Any]:
        """Return the owners that have hooks now, or had some when the hooks were saved."""
        had_hooks = {owner_id for owner_id, _ in self._copies}.__contains__
        positions = itertools.compress(itertools.count(), map(had_hooks, map(id, owners)))
        return [owners[at] for at in {*positions, *_positions_with_hooks(owners, names)}]

    def _is_followed(self, module: nn.Module) -> bool:
        return self._layout.outlines[id(module)].is_usual and self._layout.is_of_same_class(module)

    def _changes_of(
        self, owners: Sequence[object], names: Sequence[str], new_ids: range
    ) -> Iterator[Change]:
        for owner, name in itertools.product(owners, names):
            table = getattr(owner, name, None)
            if table is None or not (table or (id(owner), name) in self._copies):
                continue
            saved = self._copies.get((id(owner), name), {})
            if not is_same_table(table, saved):
                added = _own_hooks(table, lambda key: key in new_ids)
                removed = _own_hooks(saved, lambda key, table=table: key not in table)
                if added or removed:
                    undo = functools.partial(_undo, table, saved, added, removed)
                    yield Change(id(owner), undo)


def _own_hooks(table: _Table, is_wanted: Callable[..., bool]) -> set[int]:
    """Return the keys that ``is_wanted`` accepts, of the hooks that are the program's own."""
    return {
        key
        for key, hook in dict(table).items()
        if type(key) is int and is_wanted(key) and not _is_self_managed(hook)
    }


def _is_self_managed(hook: object) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).startswith(_SELF_MANAGED)


def _undo(table: _Table, saved: _Table, added: set[int], removed: set[int]) -> None:
    # Hooks run in their table's order, so a removed one must return to its place.
    older = {key: hook for key, hook in saved.items() if key in table or key in removed}
    hooks = {key: hook for key, hook in (older | dict(table)).items() if key not in added}
    refill(table, hooks)
