"""Start warm ranks under ``collsafe run``, with this process in the place of torchrun's agent."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch.distributed as dist

from tests import warm
from tests.multiproc.support import environment

TRAINEE = Path(__file__).with_name("trainee.py")
ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.02


@dataclasses.dataclass
class Ended:
    statuses: list
    output: str
    """Of all ranks."""


class Job:
    """Like torchrun it hosts the store, and ends all ranks once one has failed."""

    def __init__(self, folder, *words, ranks=3, preload=(), **variables):
        """``words`` follow ``collsafe run``."""
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._log = Path(folder) / "output"
        variables |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._store.port),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "PYTHONPATH": str(ROOT),
        }
        command = [warm.python(*preload), "-m", "collsafe", "run", *map(str, words)]
        with open(self._log, "ab") as log:
            self.processes = [
                subprocess.Popen(
                    command,
                    env=environment(**variables, RANK=str(rank), LOCAL_RANK=str(rank)),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                for rank in range(ranks)
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._signal(signal.SIGKILL)
        for process in self.processes:
            process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def is_running(self):
        return all(process.poll() is None for process in self.processes)

    def _signal(self, number):
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    def wait(self, seconds=300):
        deadline = time.monotonic() + seconds
        has_terminated = False
        while None in (statuses := [process.poll() for process in self.processes]):
            assert time.monotonic() < deadline, f"The job hangs.\n{self.output}"
            if any(statuses) and not has_terminated:
                has_terminated = True
                self._signal(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
        return Ended(statuses, self.output)


def start_trainee(folder, *flags, ranks=3, **plan):
    """``plan`` has fields of the trainee's ``Plan``."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    preload = ("accelerate",) if plan.get("stack") == "accelerate" else ()
    argument = json.dumps({"folder": str(folder), **plan})
    return Job(folder, *flags, TRAINEE, argument, ranks=ranks, preload=preload)


def train(folder, *flags, **options):
    with start_trainee(folder, *flags, **options) as job:
        return job.wait()


def outcome(folder):
    """All that the trainee's ranks have ended with, and the last of each of their notes."""
    found = {}
    for path in Path(folder).glob("result *"):
        found |= {(path.name, key): value for key, value in json.loads(path.read_text()).items()}
    for path in Path(folder).glob("notes *"):
        for line in path.read_text().splitlines():
            name, key, value = json.loads(line)
            found[path.name, name, key] = repr(value)  # As text, a NaN equals itself.
    return found


def fired(folder):
    return {path.name.removeprefix("fired ") for path in Path(folder).glob("fired *")}
