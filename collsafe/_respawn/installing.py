"""Put a worker's detour and its lasting teams in place, before the program makes a group."""

from __future__ import annotations

import atexit
import functools
import os

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from collsafe._backends.c10d import current
from collsafe._respawn import detour, notices
from collsafe._respawn import member as members_home
from collsafe._respawn.member import Member, Mode
from collsafe._respawn.supervisor import Life
from collsafe._respawn.team import LastingTeams
from collsafe._runtime import ending, succession
from collsafe._torch import internals
from collsafe._torch.tap import tap

__protected__ = True

_OWN_LOOP = (
    "the program trains outside collsafe.steps. Write the loop as: "
    "for step in collsafe.steps(loader, model, optimizer): with step as batch: ..."
)


def install(life: Life, timeout: float, is_strict: bool) -> Member:
    member = Member(life, timeout, is_strict)
    members_home.member = member
    current.find_lasting_team = LastingTeams(member).find
    tap.detour = functools.partial(detour.make_kernel, member)
    if life.is_newcomer:
        succession.hide()
        # Its groups must connect to nobody. They are never used, since they get successors.
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        os.environ.pop("TORCH_DIST_INIT_BARRIER", None)
        # A fault has done its work in the first process, and would kill each new one too.
        os.environ.pop("COLLSAFE_INJECT", None)
        tap.install()

    def after_update(*arguments: object) -> None:
        # The hook stays, since torch is in the midst of its table of hooks.
        if not internals.is_traced() and member.mode is Mode.SET_UP:
            member.close("")
            if dist.is_initialized() and dist.get_rank() == 0:
                notices.cannot_help(_OWN_LOOP)

    register_optimizer_step_post_hook(internals.never_compiled(after_update))

    def say_farewell() -> None:
        """A process that ends by its own will is not replaced. A spare speaks for nobody."""
        is_spare = life.is_newcomer and not member.birth
        if os.getpid() == member.pid and not is_spare and not life.locker.farewell.get():
            life.locker.farewell.put("its program has ended by itself")

    atexit.register(say_farewell)
    ending.before_exit.insert(0, say_farewell)
    return member
