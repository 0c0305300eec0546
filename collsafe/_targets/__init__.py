"""What a block's ``target`` means: which ranks it spans, and which training state lies behind it.

A framework is looked at only if the program has imported it, since otherwise the target cannot be one of its objects.
"""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from .._backends.base import Team
from .._backends.single import SingleTeam
from .._imports import load
from .._settings import launched_as
from .step import Part

_alone = SingleTeam()
_MPI_TEAMS = "_backends.mpi.team"
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_ACCEPTED = (
    "None, a ProcessGroup, a DeviceMesh, a module (plain, DDP or FSDP), a list of modules and optimizers, "
    "an Accelerator, a PartialState, a DeepSpeedEngine or an mpi4py intracommunicator"
)


def resolve(target: object) -> tuple[Team, list[Part]]:
    if is_communicator(target):
        return load(_MPI_TEAMS).team_for(target), []
    if "torch" not in sys.modules:
        if target is not None:
            raise refusal(target)
        return on_its_own(), []
    groups = load("_targets.groups")
    if target is None or groups.is_group(target):
        return groups.team_of(target), []
    from . import accelerate, modules

    members = target if isinstance(target, list | tuple) else [target]
    parts = modules.parts_of(members)
    if parts:
        return groups.team_of(modules.span_of(members)), parts
    parts = accelerate.parts_of(target)
    if parts is None:
        raise refusal(target)
    return groups.team_of(None), parts


def is_communicator(target: object) -> bool:
    return isinstance(target, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ()))


def _mpi_world() -> Any:
    """None unless the program uses MPI on several ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi.COMM_WORLD if mpi and is_running and mpi.COMM_WORLD.size > 1 else None


def team_if_any(target: object) -> Team:
    """For a watchdog, which may well be guarding the very call that makes the group."""
    dist = sys.modules.get("torch.distributed")
    if target is None and not (dist is not None and dist.is_available() and dist.is_initialized()):
        return _alone if _mpi_world() is None else on_its_own()
    return resolve(target)[0]


def own_rank() -> int:
    """In the whole job. It starts nothing."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    if (world := _mpi_world()) is not None:
        return int(world.rank)
    return (launched_as() or (0, 1))[0]


def refusal(target: object) -> TypeError:
    hint = ""
    if inspect.isroutine(target):
        hint = " As a decorator it needs parentheses: @collsafe.agree_raise()"
    elif isinstance(target, str):
        hint = f" To name the block, write name={target!r}."
    return TypeError(f"The target must be {_ACCEPTED}, not {type(target).__name__}.{hint}")


def alone() -> Team:
    return _alone


def on_its_own() -> Team:
    """The team of a process that has no process group. That must not pass for a guarded job of many."""
    if (world := _mpi_world()) is not None:
        team: Team = load(_MPI_TEAMS).team_for(world)
        return team
    for name in _SIZE_VARIABLES:
        size = os.environ.get(name, "").strip()
        if size.isdigit() and int(size) > 1:
            raise RuntimeError(
                f"{name}={size} says that this is one of several ranks, but there is no process group to agree on. "
                "Call torch.distributed.init_process_group() before the block, create the Accelerator first "
                "(on CPU: Accelerator(cpu=True)), or import mpi4py.MPI. "
                f"If this process really is on its own, unset {name}."
            )
        if size:
            break
    return _alone
