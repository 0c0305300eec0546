"""Everything that collsafe changes in Python, torch and the frameworks, and how to take it back.

Code that makes a lasting change registers how to undo it, under a ``Patch`` and a key of its own
choice. ``remove_all`` then undoes them all, when a running program sets ``COLLSAFE_DISABLE``.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__protected__ = True


class Patch(str, enum.Enum):
    """The whole list of changes. docs/architecture.md says when each is made, and why."""

    # These last until ``remove_all``.
    TAP = "A kernel ahead of each c10d operator"
    DETOUR = "A function ahead of each of those kernels"
    WAITS = "Work.wait, Work.get_future, Future.then, Future.wait and _collect_all"
    GROUPS = "new_group and split_group"
    BATCHES = "The start and end of a batch of operations"
    REGISTERED_MEMORY = "A back end's methods that register memory"
    CAPTURES = "A device graph's capture_begin and capture_end"
    SETTINGS = "torch's settings for Inductor's launcher and for NCCL's watchdog"
    INITIALISATION = "init_process_group and destroy_process_group"
    JOINING = "init_process_group, to note that the process is a rank"
    HOSTING = "The function that makes the store for env:// and tcp://"
    ENDINGS = "sys.excepthook, in a process that collsafe run has started"
    EXCEPTHOOK = "sys.excepthook"
    TERMINATION = "The handler of SIGTERM, where the program has none"
    WORKERS = "The functions that start a loader's workers, list them, and wait for a batch"
    MPI_CALLS = "The collectives, sends and receives of mpi4py's communicators"
    EXIT = "sys.exit, and mpi4py's abort status"
    UPDATES = (
        "Global hooks on an optimizer's step, "
        "and the update of a DeepSpeed engine or a ZeRO optimizer"
    )
    BACKWARD = "Autograd's entry point"
    SCALER = "GradScaler's scale, unscale_ and step"
    WRAPPERS = "The methods that run DDP, FSDP, DeepSpeed engines and pipeline schedules"
    ACCUMULATE = "Accelerator.accumulate, and the setting of its sync_gradients"
    CONSTRUCTORS = "The constructors of modules, optimizers and schedulers"
    CALLS = "Module._compiled_call_impl, which each call of a module reads"
    ALIASES = "Tensor.data, also as compiled, Tensor.numpy, __dlpack__, an RNN's flatten_parameters"
    CHECKS = "Hooks on the step of an optimizer or a scaler, a wrapper's entry, a sampler's pass"
    PADDING = "DDP's broadcast of buffers, and SyncBatchNorm.forward"
    GUARD = "Methods of the objects that guard was given"
    ENTRANCES = "The methods that set a trainer or a DeepSpeed engine to work"

    # The code that makes one of these takes it back by itself, as soon as it has served.
    SIGNAL_HANDLERS = "Python's handlers of the stop_on signals, of SIGTERM and of SIGCHLD"
    ABORTS = "The handler of SIGABRT, where the program has none, while there is a job on Gloo"
    LONE_SAVER = "What tells a process its rank, while it saves a checkpoint alone"
    IMPORT_HOOK = "A finder in sys.meta_path, until the program imports the libraries"
    TRIPWIRES = "init_process_group and destroy_process_group, until a process turns out a rank"
    INSTRUCTION_HOOK = "A tool of sys.monitoring or a trace function, for one instruction"
    LOOP_HOOKS = "A hook on the step of each optimizer of a loop over steps"
    LAZY_GROUPS = "The variables by which torch connects a new group, until a newcomer has met"

    # These stay until the process ends.
    CHILDREN = "The method that runs a child of multiprocessing"
    CHILDS_ERROR = "traceback.print_exc, in a child of multiprocessing"
    FIRST_UPDATE = "A global hook on an optimizer's step, which warns of options with no effect"
    STACK_DUMPS = "faulthandler's handler of a real-time signal, and its timer"
    PROCESS_HOOKS = "Hooks for exit and fork, and an attribute on MPI's COMM_SELF"
    SUPERVISOR = "A fork as torch is imported, and the signal handlers of the parent"
    WORKER_HOOKS = "A global hook on an optimizer's step, and one for the main thread's end"
    SUCCESSORS = "Further groups in torch's tables, which serve in place of the program's"


_undo_steps: dict[tuple[Patch, object], Callable[[], object]] = {}
"""How to undo each patch and key, in the order in which they were registered."""
in_use: list[Patch] = []
"""``remove_all`` spares these, since a result would be wrong without them."""
_INHERITED = object()
"""Stands for an attribute that an object does not hold itself."""


def is_new(patch: Patch, key: object = None) -> bool:
    """Whether the caller should make this patch. True once, and again after each ``remove_all``."""
    if (patch, key) in _undo_steps:
        return False
    on_removal(patch, key, lambda: None)
    return True


def on_removal(patch: Patch, key: object, undo: Callable[[], object] | None) -> None:
    """Have ``remove_all`` call ``undo``, in place of any earlier one. None just drops that one."""
    _undo_steps.pop((patch, key), None)  # So that the new entry goes to the end.
    if undo is not None:
        _undo_steps[patch, key] = undo


def replace(patch: Patch, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Set an attribute of a module or a class to ``wrap(original)``, unless that has been done."""
    key = (id(owner), name)
    if not is_new(patch, key):
        return
    original = getattr(owner, name)
    # What the owner stores can differ from what it gives out, as with a static method.
    stored = original
    if hasattr(owner, "__dict__"):
        stored = vars(owner).get(name, _INHERITED)
    wrapper = wrap(original)
    setattr(owner, name, wrapper)
    on_removal(patch, key, _ReplacedAttribute(patch, owner, name, wrapper, stored).restore)


def remove(patch: Patch, key: object = None) -> bool:
    """Undo one patch. Returns whether it had been made."""
    undo = _undo_steps.pop((patch, key), None)
    if undo is not None:
        undo()
    return undo is not None


def remove_all() -> None:
    """Undo every registered patch. The latest goes first, since it may lie on an earlier one."""
    for key in reversed(list(_undo_steps)):
        if key[0] not in in_use:
            remove(*key)  # An earlier step may have dropped it.


@dataclass(frozen=True, eq=False)
class _ReplacedAttribute:
    patch: Patch
    owner: Any
    name: str
    wrapper: object
    stored: object
    """What the owner itself held before, or ``_INHERITED``."""

    def restore(self) -> None:
        # A descriptor may give out something other than itself.
        stored = getattr(self.owner, "__dict__", {}).get(self.name)
        if stored is not self.wrapper and getattr(self.owner, self.name) is not self.wrapper:
            # Another library has wrapped the attribute since, and would lose its own patch. So
            # collsafe's wrapper stays, and only passes calls on. It stays registered too, or it
            # would be added twice.
            on_removal(self.patch, (id(self.owner), self.name), self.restore)
        elif self.stored is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.stored)
