"""Put a worker's detour and its lasting teams in place, before the program makes a group."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from collsafe._backends.c10d import current
from collsafe._respawn import detour, forking, lull, notices
from collsafe._respawn import member as members_home
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.supervisor import Life
from collsafe._respawn.team import LastingTeams
from collsafe._runtime import ending, launchers, patches, succession
from collsafe._step import targets
from collsafe._torch import internals
from collsafe._torch.tap import tap

__protected__ = True

_OWN_LOOP = (
    "the program trains outside collsafe.steps. Write the loop as: "
    "for step in collsafe.steps(loader, model, optimizer): with step as batch: ..."
)
_ENDED_EARLY = "its program has ended before the loop"


def install(life: Life, timeout: float, is_strict: bool, is_below_rank: bool) -> Member:
    """``is_below_rank`` says that a rank has started this process, which is then none itself."""
    member = Member(life, timeout, is_strict)
    member.set_up_obstacle = life.obstacle
    members_home.member = member
    current.find_lasting_team = LastingTeams(member).find
    lull.is_on = functools.partial(_is_in_lull, member)

    # Injected faults may have had the tap installed already, and so without the detour.
    had_tap = patches.remove(patches.Patch.TAP)
    tap.detour = functools.partial(detour.make_kernel, member)
    if life.is_newcomer:
        succession.hide()
        # Its groups must connect to nobody. They are never used, since they get successors.
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        os.environ.pop("TORCH_DIST_INIT_BARRIER", None)
    if life.is_newcomer or had_tap:
        tap.install()

    def after_update(*arguments: object) -> None:
        # The hook stays, since torch is in the midst of its table of hooks.
        if not internals.is_traced() and member.mode is Mode.SET_UP:
            member.close("")
            if not is_below_rank and targets.own_rank() == 0:
                notices.cannot_help(_why_not_covered(life))

    register_optimizer_step_post_hook(internals.never_compiled(after_update))
    if life.aide is not None:
        _hook_end(member)
    return member


def _why_not_covered(life: Life) -> str:
    """For an update that is made outside ``steps``."""
    size = dist.get_world_size() if dist.is_initialized() else launchers.presumed_place().size
    if size == 1:
        return forking.ONE_RANK
    return life.obstacle or _OWN_LOOP


def _is_in_lull(member: Member) -> bool:
    if member.life.is_newcomer and member.members is None:
        return True
    if member.members is None or member.is_closed:
        return False
    job = member.job
    return job is None or job.state.is_paused or bool(job.least_timeout)


def _hook_end(member: Member) -> None:
    """A process that ends by its own will is not replaced."""
    life = member.life

    def say_farewell() -> None:
        if os.getpid() == member.pid and not life.locker.farewell.get():
            life.locker.farewell.put("its program has ended by itself")

    def after_main() -> None:
        # The program's exit hooks might save an untrained model, or remove the rank's files.
        if os.getpid() == member.pid and life.is_newcomer and member.members is None:
            member.give_up_as_newcomer(_ENDED_EARLY)
        say_farewell()

    # This hook runs before those of ``atexit``, and also in a forked child of ``multiprocessing``.
    private_threading: Any = threading
    with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
        private_threading._register_atexit(after_main)
    ending.before_exit.insert(0, say_farewell)
