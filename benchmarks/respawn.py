"""the share of its steps that a job on 2 ranks keeps when a rank is killed once a minute."""

import contextlib
import importlib.util
import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from .figures import compare, free_port

KILLS = int(os.environ.get("KILLS", "2"))
INTERVAL = float(os.environ.get("INTERVAL", "60"))
PAIRS = int(os.environ.get("PAIRS", "60"))
WARM_STEPS = 8
WAIT = 300
JOB = str(Path(__file__).with_name("killed_job.py"))
RESPAWN = [sys.executable, "-m", "collsafe", "run", "--respawn", "100"]
WAYS = {
    "spare": "--respawn with --spare",
    "respawn": "--respawn",
    "restart": "torchrun restart with rescue",
    "torchft": "torchft",
}


class Step(NamedTuple):
    number: int
    time: float
    pid: int


class Outcome(NamedTuple):
    kept: float
    """The share of an undisturbed run's steps."""
    lost: float
    """The seconds that each kill costs in all."""
    delay: float
    """Those by which it delays the step that it hits."""
    sound: float
    """The seconds of an undisturbed step."""


def torchrun(restarts: int = 0) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [*launcher, *meeting, f"--max-restarts={restarts}"]


@contextlib.contextmanager
def running(
    command: list[str], folder: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    with open(folder / "output", "ab") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(WAIT)


def steps_of(folder: Path, rank: int) -> list[Step]:
    path = folder / f"steps {rank}"
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [Step(int(number), float(at), int(pid)) for number, at, pid in rows]


def await_steps(folder: Path, is_enough: Callable[[list[Step]], bool]) -> None:
    deadline = time.monotonic() + WAIT
    while not is_enough(steps_of(folder, 0)):
        assert time.monotonic() < deadline, (folder / "output").read_text()[-4000:]
        time.sleep(0.1)


def kill_each_minute(folder: Path, after_kill: Callable[[], object]) -> Outcome:
    await_steps(folder, lambda steps: len(steps) >= WARM_STEPS)
    first = steps_of(folder, 0)[-1]
    for number in range(KILLS):
        time.sleep(first.time + (number + 1 / 3) * INTERVAL - time.monotonic())
        os.kill(steps_of(folder, 1)[-1].pid, signal.SIGKILL)
        after_kill()
    await_steps(folder, lambda steps: steps[-1].time > first.time + KILLS * INTERVAL)

    steps = [step for step in steps_of(folder, 0) if step.time >= first.time]
    assert len({step.pid for step in steps_of(folder, 1)}) == KILLS + 1
    # An undisturbed run would take this long for each step, on the machine as it is now.
    durations = sorted(later.time - step.time for step, later in itertools.pairwise(steps))
    sound = statistics.median(durations)
    delay = statistics.mean(durations[-KILLS:]) - sound
    needed = (steps[-1].number - first.number) * sound
    taken = steps[-1].time - first.time
    return Outcome(needed / taken, (taken - needed) / KILLS, delay, sound)


def measure(way: str, folder: Path) -> Outcome:
    job = [JOB, way, str(folder), "0"]
    commands = {
        "spare": [*RESPAWN, "--spare", *torchrun(), *job],
        "respawn": [*RESPAWN, *torchrun(), *job],
        "restart": [*torchrun(restarts=KILLS), *job],
    }
    with running(commands[way], folder):
        return kill_each_minute(folder, lambda: None)


def measure_torchft(folder: Path) -> Outcome:
    """Nothing restarts a replica of torchft's, so that is done here, as it is killed."""
    os.environ.setdefault("RUST_LOG", "error")  # Its coordinator logs several lines for each step.
    from torchft.coordination import LighthouseServer

    port = free_port()
    lighthouse = LighthouseServer(f"127.0.0.1:{port}", min_replicas=2, heartbeat_timeout_ms=1000)
    command = [sys.executable, JOB, "torchft", str(folder), str(port)]
    with contextlib.ExitStack() as stack:
        stack.callback(lighthouse.shutdown)

        def start(rank: int = 1) -> None:
            stack.enter_context(running(command, folder, RANK=str(rank)))

        start(0)
        start(1)
        return kill_each_minute(folder, after_kill=start)


def measure_healthy(folder: Path) -> None:
    """Two jobs take a step in turn, so that the machine's drift hits both alike."""
    timeout = timedelta(seconds=WAIT)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timeout)
    launchers = {"healthy-steps": [*RESPAWN, *torchrun()], "healthy-agreed": torchrun()}
    times: dict[str, list[float]] = {way: [] for way in launchers}
    with contextlib.ExitStack() as stack:
        for way, launcher in launchers.items():
            stack.enter_context(
                running([*launcher, JOB, way, str(folder), str(store.port)], folder)
            )
            store.wait([f"{way} done 0 {rank}" for rank in range(2)])
        for number in range(1, WARM_STEPS + PAIRS + 1):
            for way in sorted(launchers, reverse=bool(number % 2)):
                began = time.monotonic()
                store.set(f"{way} go {number}", "")
                store.wait([f"{way} done {number} {rank}" for rank in range(2)])
                times[way].append(1000 * (time.monotonic() - began))
    own, rival = (found[WARM_STEPS:] for found in times.values())
    compare("a healthy step under steps and --respawn, ms", own, {"agreed": rival})
    print(f"  a bare copy of the state: {float((folder / 'copy 1').read_text()):.2f} s", flush=True)


def why_no_torchft() -> str:
    if importlib.util.find_spec("torchft") is None:
        return "it is not installed"
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "it listens on all interfaces, so it runs only in a network namespace with loopback"
    return ""


def main() -> None:
    for way in os.environ.get("WAYS", ",".join([*WAYS, "healthy"])).split(","):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if way == "healthy":
                measure_healthy(folder)
                continue
            if way == "torchft" and why_no_torchft():
                print(f"  torchft is left out, since {why_no_torchft()}")
                continue
            outcome = measure_torchft(folder) if way == "torchft" else measure(way, folder)
            lines = (folder / "output").read_text().splitlines()
        print(
            f"  {WAYS[way]}: keeps {outcome.kept:.1%} of its steps. "
            f"A kill costs {outcome.lost:.1f} s, and delays its own step by {outcome.delay:.1f} s. "
            f"A sound step takes {outcome.sound:.2f} s",
            flush=True,
        )
        for line in lines:
            if "has been replaced" in line:
                print(f"    {line}")
