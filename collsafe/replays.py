"""``replay``: get a kept batch back, with the random state that it had."""

from __future__ import annotations

import contextlib
import os
from types import TracebackType
from typing import Any

from collsafe._kept import entry, random_state
from collsafe._protocol.text import printable
from collsafe._settings import log


class replay:
    """A context manager that gives a batch which ``keep=`` has saved.

    Inside it, the default generators of Python, NumPy and torch are as they were when that batch
    began. Afterwards they are put back. It needs no process group, and runs no code from the file.
    Tensors come on the kind of device that they were on, or on the CPU if this process has none.

    Args:
        path: One file in the folder that ``keep`` has named.

    Attributes:
        step: The step's number, as the trainer logs it or else as the journal counts it.
        rank, host, world_size, job: Where the batch was running.
        time: When it failed, in seconds since 1970.
        error: The ``Failure``. It may be that of another rank, if a bad value was found in reduced
            gradients.
        caveats: A sentence for each way in which the batch or the random state may differ from
            what the step had. Entering logs them as a warning.

    Raises:
        ValueError: The file is no kept batch, is damaged, or is in the format of a later release.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(os.fspath(path)))
        contents = entry.read(self._path)
        circumstances = contents.circumstances
        self.step = circumstances.step
        self.rank = circumstances.rank
        self.host = circumstances.host
        self.world_size = circumstances.world_size
        self.job = circumstances.job
        self.time = circumstances.time
        self.error = circumstances.error
        self.caveats = contents.caveats + [
            f"The step ran on a {kind} device and this process has none, so its draws will differ."
            for kind in random_state.missing_devices(contents.random_state)
        ]
        self._unused: entry.Contents | None = contents
        self._open_uses: list[contextlib.ExitStack] = []

    def __enter__(self) -> Any:
        # An earlier use may have changed its batch.
        contents = self._unused or entry.read(self._path)
        self._unused = None
        if self.caveats:
            log.warning("collsafe: %s", printable(f"in {self._path}: {' '.join(self.caveats)}"))
        use = contextlib.ExitStack()
        use.enter_context(random_state.in_force(contents.random_state))
        self._open_uses.append(use)
        return contents.batch

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        self._open_uses.pop().close()
