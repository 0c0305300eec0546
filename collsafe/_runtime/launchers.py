"""What a launcher tells a process through its environment: its rank, and how many ranks there are.

A process can have the variables of several launchers, as when ``srun`` starts ``torchrun``. The
innermost launcher is the one that counts.

Slurm's variables prove less than the others, since two kinds of process have them and are no ranks:

- The shell of a batch script, under ``sbatch``. That shell is recognised by being in no *step*,
  which is Slurm's word for the processes of one ``srun``.
- A launcher that ``srun`` has started, as in ``srun torchrun ...``. Its variables are just like
  those of a rank.

So there are three ways to ask. ``launched_as`` is for a process that may be anything.
``presumed_place`` is for one that is known to do a rank's work. ``checked_launch`` is for a command
that must have peers, and refuses bad values.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

__protected__ = True


@dataclass(frozen=True)
class Launcher:
    """The names of one launcher's variables. Where there are several, the first set one counts."""

    name: str
    rank_variable: str
    size_variables: tuple[str, ...]
    local_rank_variables: tuple[str, ...]
    is_mpi: bool = False


TORCHRUN = Launcher(
    name="torchrun",
    rank_variable="RANK",
    size_variables=("WORLD_SIZE",),
    local_rank_variables=("LOCAL_RANK", "SLURM_LOCALID"),
)
OPEN_MPI = Launcher(
    name="Open MPI",
    rank_variable="OMPI_COMM_WORLD_RANK",
    size_variables=("OMPI_COMM_WORLD_SIZE",),
    local_rank_variables=("OMPI_COMM_WORLD_LOCAL_RANK",),
    is_mpi=True,
)
PMI = Launcher(
    name="PMI",
    rank_variable="PMI_RANK",
    size_variables=("PMI_SIZE",),
    local_rank_variables=("MPI_LOCALRANKID", "SLURM_LOCALID"),
    is_mpi=True,
)
SLURM = Launcher(
    name="Slurm",
    rank_variable="SLURM_PROCID",
    size_variables=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_rank_variables=("SLURM_LOCALID",),
)

_LAUNCHERS = (TORCHRUN, OPEN_MPI, PMI, SLURM)
"""Slurm is last, since the others inherit its variables when they run in an allocation."""

_CAUGHT_BY_TORCHRUN = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
"""The signals that torchrun catches, in versions of torch that have no variable for them."""
_WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2")
_IGNORED_BY_DEFAULT = ["SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH"]

# These give a port that all ranks of a Slurm step can work out by themselves. The range lies below
# the ports that Linux hands out automatically.
_FIRST_DERIVED_PORT = 20_000
_DERIVED_PORTS = 10_000
_PORTS_PER_JOB = 31


class Place(NamedTuple):
    """A process's rank, and the number of ranks."""

    rank: int
    size: int


ALONE = Place(rank=0, size=1)


class DeclaredSize(NamedTuple):
    """A number of ranks, and the variable that gives it."""

    variable: str
    size: int


@dataclass(frozen=True)
class Launch:
    """All that a launcher says of this process."""

    launcher: Launcher
    rank: int
    size: int
    local_rank: int


# For the library, which passes over values that it cannot read


def launched_as() -> Place | None:
    """This process's place, if it is certainly a rank. Slurm's variables do not prove that."""
    for launcher in (TORCHRUN, OPEN_MPI, PMI):
        place = _place_from(launcher)
        if place is not None:
            return place
    return None


def presumed_place() -> Place:
    """The place of a process that does a rank's work, such as running a block or the user's script.

    Such a process is no launcher, so Slurm's variables count too.
    """
    place = launched_as()
    if place is None and not _is_batch_script():
        place = _place_from(SLURM)
    return place or ALONE


def declared_size() -> DeclaredSize | None:
    """How many ranks the innermost launcher has started. None if no launcher says."""
    for launcher in _LAUNCHERS:
        # Read only the first variable, since a batch script's shell has SLURM_NTASKS although it
        # runs alone.
        variable = launcher.size_variables[0]
        text = _read(variable)
        if text.isdigit():
            return DeclaredSize(variable, int(text))
        if text:
            return None
    return None


def torchrun_error_file() -> str | None:
    """Where torchrun looks for this process's error, once it has exited."""
    return os.environ.get("TORCHELASTIC_ERROR_FILE") or None


def torchrun_restart_count() -> str:
    """How often torchrun has restarted the ranks, as a text to put into a name."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def torchrun_local_size() -> int | None:
    """How many ranks this machine's torchrun agent has started. None if it does not say."""
    text = _read("LOCAL_WORLD_SIZE")
    return int(text) if text.isdecimal() else None


def is_fatal_to_torchrun(signal_name: str) -> bool:
    """Whether a scheduler would end this job at once by sending it that signal.

    Slurm signals every process of a step. Under ``srun torchrun`` those include torchrun, which
    catches only the signals on its list, and takes the job's store with it if it dies. Where the
    scheduler is unknown, it is taken to do the same with the usual warning signals.
    """
    may_be_warned = "SLURM_JOB_ID" not in os.environ and signal_name in _WARNING_SIGNALS
    if "TORCHELASTIC_RUN_ID" not in os.environ or not (_is_in_slurm_step() or may_be_warned):
        return False
    caught = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", _CAUGHT_BY_TORCHRUN)
    survived = [name.strip() for name in caught.split(",")] + _IGNORED_BY_DEFAULT
    return signal_name not in survived


def is_store_in_torchrun_agent() -> bool:
    """Whether the job's store lives in torchrun's first agent, and so in no rank's process."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _place_from(launcher: Launcher) -> Place | None:
    rank = _read(launcher.rank_variable)
    if not rank.isdigit():
        return None
    for variable in launcher.size_variables:
        size = _read(variable)
        if size.isdigit():
            return Place(int(rank), int(size))
    return Place(int(rank), size=1)


def _is_batch_script() -> bool:
    """Whether this runs in a Slurm job, but not under ``srun``."""
    return "SLURM_JOB_ID" in os.environ and not _is_in_slurm_step()


def _is_in_slurm_step() -> bool:
    return any(name.startswith("SLURM_STEP") for name in os.environ)


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


# For commands, which refuse values that they cannot read


def checked_launch() -> Launch | None:
    """What the innermost launcher says. None if no launcher has started this process.

    Raises:
        ValueError: One of that launcher's variables is no whole number.
    """
    for launcher in _LAUNCHERS:
        if not os.environ.get(launcher.rank_variable):
            continue
        if launcher is SLURM and _is_batch_script():
            continue
        rank = whole_number(launcher.rank_variable)
        size = whole_number(*launcher.size_variables, default=1)
        local_rank = whole_number(*launcher.local_rank_variables, default=rank)
        return Launch(launcher, rank, size, local_rank)
    return None


def slurm_address(size: int) -> tuple[str, int] | None:
    """A host and a port at which the ranks can meet, if they are just the tasks of a Slurm step.

    The host is the step's first. The port differs between jobs and steps that may share that host.
    """
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if not nodes or whole_number(*SLURM.size_variables) != size:
        return None
    # Take the first number of each range: "r[2-3]n[07,09-12],login" becomes "r2n07,login".
    first_hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes)
    host = first_hosts.partition(",")[0]
    offset = _PORTS_PER_JOB * whole_number("SLURM_JOB_ID") + whole_number("SLURM_STEP_ID")
    return host, _FIRST_DERIVED_PORT + offset % _DERIVED_PORTS


def whole_number(*variables: str, default: int = 0) -> int:
    """The value of the first of these variables that is set.

    Raises:
        ValueError: That value is no whole number.
    """
    for variable in variables:
        text = _read(variable)
        if not text:
            continue
        if not text.isdecimal():
            raise ValueError(
                f"The environment variable {variable} must be a whole number from 0, not {text!r}."
            )
        return int(text)
    return default
