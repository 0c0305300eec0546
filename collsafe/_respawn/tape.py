"""The results that a rank has got from its peers, for a newcomer that runs the same code alone.

A seed or a run's name may have come by a broadcast, so calls that do nothing would not serve. The
source of a broadcast would choose another by now, so what it has sent counts as its result.
"""

from __future__ import annotations

import pickle
import sys
from typing import NamedTuple

import torch

from collsafe._protocol.sums import Sums
from collsafe._respawn.calls import Call
from collsafe._respawn.frozen import Form, Frozen, size_of
from collsafe._runtime.block import Block
from collsafe._runtime.cpython import frames
from collsafe._torch import internals

__protected__ = True

_SMALL_BYTES = 2**20
_MAX_BYTES_OF_SMALL = 256 * 2**20
_MAX_BYTES_OF_LARGE = 64 * 2**20
"""Large results are mostly weights, which a newcomer gets from a peer later."""


class OffTape(Exception):
    """The newcomer does not do what its predecessor has done. The message is a clause."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"it does not do what the lost process did: {difference}")


class _Entry(NamedTuple):
    name: str
    forms: list[Form]
    result: Frozen | Sums | None


class Tape:
    """It is written once, and can then be played by any number of newcomers."""

    def __init__(self, has_blocks: bool = True) -> None:
        """Without ``has_blocks``, it has only the results of collectives."""
        self._has_blocks = has_blocks
        self._entries: list[_Entry] = []
        self._played = 0
        self._room = {False: _MAX_BYTES_OF_SMALL, True: _MAX_BYTES_OF_LARGE}
        """The bytes that are left, by whether a result is large."""
        self.gap = ""
        """The line of the first result that was left out, and that is not known to be weights."""

    def __len__(self) -> int:
        return len(self._entries)

    def record(self, call: Call) -> None:
        """Call it when the operation has finished."""
        written = _results_of(call)
        size = size_of(written)
        is_large = size > _SMALL_BYTES
        result = None
        if size <= self._room[is_large]:
            self._room[is_large] -= size
            result = Frozen(written, is_own=True).off_device()
        elif not (self.gap or _is_source(call) or _is_in_wrappers_constructor()):
            self.gap = frames.site(sys._getframe()) or "an unknown line"
        self._entries.append(_Entry(call.name, list(map(Form.of, written)), result))

    def record_block(self, block: Block) -> None:
        if self._has_blocks:
            self._entries.append(_Entry(_name_of(block), [], block.sums))

    def rewind(self) -> None:
        self._played = 0

    def play(self, call: Call) -> None:
        """Write the recorded result into the call's tensors."""
        written = _results_of(call)
        entry = self._next(call.name)
        sent = internals.objects_being_broadcast(sys._getframe()) if _is_source(call) else None
        if sent is not None:
            if isinstance(entry.result, Frozen):
                _put_objects_back(sent, written[0], entry.result.off_device().thaw()[0])
            return
        if entry.forms != list(map(Form.of, written)):
            raise OffTape(f"its {call.name} has tensors of other sizes")
        if not isinstance(entry.result, Frozen):
            call.make_up_results()
            return
        for tensor, value in zip(written, entry.result.off_device().thaw(), strict=True):
            # A source's tensor need not be writable.
            if not (_is_source(call) and torch.equal(tensor, value.to(tensor.device))):
                tensor.detach().copy_(value)

    def play_block(self, block: Block) -> None:
        result = self._next(_name_of(block)).result if self._has_blocks else None
        if isinstance(result, Sums):
            block.sums = result

    def check_is_at_end(self) -> None:
        if self._played < len(self._entries):
            raise OffTape(f"it has left out {self._entries[self._played].name}")

    def _next(self, name: str) -> _Entry:
        expected = "nothing"
        if self._played < len(self._entries):
            expected = self._entries[self._played].name
        if name != expected:
            site = frames.site(sys._getframe())
            raise OffTape(f"it calls {name} at {site}, where that called {expected}")
        self._played += 1
        return self._entries[self._played - 1]


def _is_source(call: Call) -> bool:
    return call.name == "broadcast_" and not call.request().written


def _results_of(call: Call) -> list[torch.Tensor]:
    request = call.request()
    return list(request.inputs if _is_source(call) else request.written)


def _put_objects_back(
    sent: internals.BroadcastObjects, own_pickles: torch.Tensor, recorded_pickles: torch.Tensor
) -> None:
    """torch does not unpickle on the source, which would so keep the objects that it has made."""
    if torch.equal(own_pickles.cpu(), recorded_pickles.cpu()):
        return
    for place, data in enumerate(recorded_pickles.split(sent.sizes)):
        sent.objects[place] = pickle.loads(bytes(data.tolist()))


def _name_of(block: Block) -> str:
    return f"the block {block.name!r}"


def _is_in_wrappers_constructor() -> bool:
    modules = map(frames.module_of, frames.walk(sys._getframe()))
    return internals.SYNC_OF_WEIGHTS in modules
