"""A supervisor's *aide*: a process beside the workers, which does what the supervisor cannot.

- It takes no signal, and keeps each one pending. So it knows whether a signal has gone to the
  rank's whole process group or job, and has reached the worker already.
- It hosts the job's store where rank 0's worker would have. The supervisor could not fork a
  newcomer while it had the server's thread and connections.
- It tells the peers if the supervisor is killed.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

from collsafe._protocol import timing
from collsafe._respawn.locker import Locker
from collsafe._respawn.reporter import Reporter
from collsafe._runtime.signals import relay

__protected__ = True


class Hosting(NamedTuple):
    """What ``TCPStore`` needs to start a server."""

    host_name: str
    port: int
    world_size: int | None
    timeout: timedelta
    use_libuv: bool


class Aide:
    """The aide as the supervisor sees it, and in a worker as that does."""

    def __init__(self, signals: relay.Relay, locker: Locker, budget: int) -> None:
        self._supervisors_end, for_supervisor = multiprocessing.Pipe()
        self._workers_end, for_workers = multiprocessing.Pipe()
        self._question_count = 0
        self.pid = signals.fork(keeps_signals_pending=True)
        if self.pid == 0:
            try:
                self._supervisors_end.close()
                _Service(for_supervisor, for_workers).run()
                refusal = f"the supervisor of rank {locker.rank.get()} is lost"
                Reporter(locker, budget).report(-signal.SIGKILL, False, refusal)
            finally:
                os._exit(0)
        for_supervisor.close()
        for_workers.close()

    # For the supervisor

    def has_seen(self, number: int) -> bool:
        """Whether the aide has got this signal too. It forgets each that it is asked for."""
        self._question_count += 1
        deadline = time.monotonic() + timing.REPLY_WAIT
        with contextlib.suppress(OSError, EOFError):
            self._supervisors_end.send((self._question_count, number))
            while self._supervisors_end.poll(max(0, deadline - time.monotonic())):
                question, has_seen = self._supervisors_end.recv()
                if question == self._question_count:
                    return bool(has_seen)
        return False

    def dismiss(self) -> None:
        with contextlib.suppress(ChildProcessError):  # It has ended, and its id is free.
            if os.waitpid(self.pid, os.WNOHANG) == (0, 0):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)

    # For a worker

    def leave_to_supervisor(self) -> None:
        """The aide learns of the supervisor's end only if nobody else has this connection."""
        self._supervisors_end.close()

    def host(self, number: int, hosting: Hosting) -> Exception | None:
        """Start a store. Returns once all ranks have connected, or else with torch's error.

        ``number`` names it for ``release``. The store's own timeout bounds the wait.
        """
        try:
            self._workers_end.send((number, hosting))
            while True:
                answered, error = self._workers_end.recv()
                if answered == number:  # An interrupt may have cut off an earlier wait.
                    assert error is None or isinstance(error, Exception)
                    return error
        except (OSError, EOFError) as error:
            return error

    def release(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._workers_end.send((number, None))


class _Service:
    """The aide's own program."""

    def __init__(self, supervisor: Any, workers: Any) -> None:
        self._supervisor = supervisor
        self._workers = workers
        self._stores: dict[int, object] = {}

    def run(self) -> None:
        """Returns when the supervisor is gone."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                ready = multiprocessing.connection.wait([self._supervisor, self._workers])
                if self._supervisor in ready:
                    self._answer_supervisor()
                else:
                    self._answer_worker()

    def _answer_supervisor(self) -> None:
        question, number = self._supervisor.recv()
        has_seen = signal.sigtimedwait([number], timing.BROADCAST_WAIT) is not None
        self._supervisor.send((question, has_seen))

    def _answer_worker(self) -> None:
        number, hosting = self._workers.recv()
        if hosting is None:
            self._stores.pop(number, None)
            return
        # The server waits for all ranks, and a signal may come meanwhile.
        threading.Thread(
            target=self._host, args=(number, hosting), name="collsafe-host", daemon=True
        ).start()

    def _host(self, number: int, hosting: Hosting) -> None:
        # An import would wait for ever, since the process was forked within that of torch.
        store_class = sys.modules["torch.distributed"].TCPStore
        try:
            self._stores[number] = store_class(
                **hosting._asdict(), is_master=True, multi_tenant=True
            )
        except Exception as error:
            self._workers.send((number, error))
        else:
            self._workers.send((number, None))
