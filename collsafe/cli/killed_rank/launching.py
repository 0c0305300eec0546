"""Do what torchrun would: host the store, start the ranks, and end them all if one fails."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import collsafe
from collsafe._protocol import timing
from collsafe.cli.killed_rank.results import Board, Result

LOOPBACK = "127.0.0.1"
_SCRIPT = Path(__file__).with_name("script.py")
_PREFIXES_NOT_PASSED_ON = ("COLLSAFE_", "_COLLSAFE_", "TORCHELASTIC_")
"""The starter may be a rank of another job, and have a journal or faults of its own."""


class Plan(NamedTuple):
    """What all who start ranks of the job have in common."""

    host: str
    port: int
    size: int
    backend: str


class Ending(NamedTuple):
    """How the ranks of one starter have ended."""

    obstacle: str | None
    """Why the job cannot be tried here, if it cannot."""
    problem: str | None
    """What has gone wrong, if anything has."""
    results: dict[int, Result]
    outputs: dict[int, str]


def host_store(host: str) -> dist.TCPStore:
    """Serve a store on a free port. Only if ``host`` is no loopback can other hosts reach it."""
    if host not in (LOOPBACK, "localhost"):
        return dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    listener = socket.create_server((LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def run(plan: Plan, devices: Mapping[int, torch.device], seconds: float) -> Ending:
    """Run the ranks that ``devices`` names, for at most that long. None is left afterwards."""
    board = Board(plan.host, plan.port)
    with tempfile.TemporaryDirectory(prefix="collsafe-") as folder:
        logs = {rank: Path(folder, str(rank)) for rank in devices}
        with contextlib.ExitStack() as started:
            processes = {
                rank: started.enter_context(_started(plan, rank, device, logs[rank]))
                for rank, device in devices.items()
            }
            _wait(processes, board, seconds)
        outputs = {rank: log.read_text(errors="backslashreplace") for rank, log in logs.items()}

    results = {rank: result for rank in devices if (result := board.result(rank))}
    problems = (_problem_of(plan, rank, results.get(rank), board.killed_pid()) for rank in devices)
    problem = board.failure() or next(filter(None, problems), None)
    return Ending(board.obstacle(), problem, results, outputs)


@contextlib.contextmanager
def _started(
    plan: Plan, rank: int, device: torch.device, log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "collsafe", "run", "--respawn", "1", str(_SCRIPT)]
    command += [str(os.getpid()), str(device), plan.backend]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=_environment(plan, rank, device),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.kill()  # A worker dies with its supervisor.
        process.wait()


def _environment(plan: Plan, rank: int, device: torch.device) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_PREFIXES_NOT_PASSED_ON)
    }
    # This process may have found collsafe in a way that a new one would not.
    path = [os.environ.get("PYTHONPATH"), str(Path(collsafe.__file__).parents[1])]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "RANK": str(rank),
        "LOCAL_RANK": str(device.index or 0),
        "WORLD_SIZE": str(plan.size),
        "MASTER_ADDR": plan.host,
        "MASTER_PORT": str(plan.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
    }


def _wait(processes: Mapping[int, subprocess.Popen[bytes]], board: Board, seconds: float) -> None:
    """Return once these ranks have ended, or any rank of the job has failed."""
    deadline = time.monotonic() + seconds
    while board.failure() is None:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        for rank, status in statuses.items():
            if status:
                board.post_failure(f"rank {rank} has ended with status {status}")
        if None not in statuses.values():
            return
        if time.monotonic() > deadline:
            board.post_failure(f"the job was not over after {seconds:g} s")
        time.sleep(timing.JOIN_POLL)


def _problem_of(plan: Plan, rank: int, result: Result | None, killed_pid: int | None) -> str | None:
    if result is None:
        return f"rank {rank} has left no result"
    if result.size != plan.size:
        return f"the job had {result.size} ranks, and not {plan.size}"
    if killed_pid is None or (rank == plan.size - 1 and result.pid == killed_pid):
        return "no rank was killed"
    if result.digest != result.undisturbed_digest:
        return "the weights or the optimizer differ from those of an undisturbed run"
    return None
