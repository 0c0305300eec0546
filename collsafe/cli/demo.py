"""``collsafe demo``: four runs of a small job on two ranks, each with a fault.

Three have the same out-of-memory error. The first has no collsafe, and hangs. The second has
``agreed``, so both ranks get the error. The third has ``attempts``, and goes on as if nothing had
happened. In the fourth a rank is killed, and ``collsafe run --respawn`` replaces it.

The ``_train`` functions run in other processes. Only they import torch.
"""

from __future__ import annotations

import argparse
import contextlib
import textwrap
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from collsafe import agreed, attempts
from collsafe.cli import killed_rank
from collsafe.testing import _specs, launch
from collsafe.testing._launch import warm_server
from collsafe.testing._run import Run

__plays_user__ = True

SUMMARY = (
    "Train a small model on two ranks, give one an OOM, and see what happens without collsafe "
    "and with it. Then kill a rank, and see it replaced."
)

_RANKS = 2
_STEPS = 6
_FAULT = "oom@backward:rank=1,step=3"
_HUNG_AFTER_SECONDS = 3.0
_PATIENCE_SECONDS = 60.0
"""The bound on a wait that is expected to end."""
_MAX_ROUNDING_ERROR = 1e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo takes no arguments."""


def execute(arguments: argparse.Namespace) -> int:
    """Returns 0 if collsafe did all that the demo claims, and otherwise 1."""
    _say(
        "Two ranks train a DDP model on the CPU. "
        "In step 3, rank 1 runs out of memory in mid-backward.\n"
    )

    _say("Without collsafe")
    _show_hang(_launch(_train_unguarded, _HUNG_AFTER_SECONDS))

    _say('\nWith collsafe.agreed(model, name="step") around the step')
    run = _launch(_train_guarded, _PATIENCE_SECONDS)
    catches = run.outcomes.values()
    if None in catches or run.fault_at is None:
        _say(f"  A rank did not get the error:\n{run.outcomes}")
        return 1
    group_works = _show_catches(catches, run.fault_at)

    _say("\nWith collsafe.attempts(model, retry=torch.OutOfMemoryError) around the step")
    difference = max(_launch(_train_retrying, _PATIENCE_SECONDS).outcomes.values())
    _say(f"  The weights differ from those of a run with no OOM by at most {difference:.0e}.")

    _say(
        f"\nNow rank 1 is killed by SIGKILL in step {killed_rank.KILLED_IN_STEP}, "
        "with collsafe.steps as the loop and under collsafe run --respawn 1"
    )
    has_survived = _show_killed_rank()

    return 0 if group_works and difference < _MAX_ROUNDING_ERROR and has_survived else 1


def _say(text: str) -> None:
    print(text, flush=True)


def _launch(train: Callable[[], object], seconds_after_fault: float) -> Run:
    """Run ``train`` on the ranks with the fault, and show what rank 0 printed."""
    run = Run(warm_server(), _RANKS, "gloo", _specs.parse_all(_FAULT))
    with run.started(train):
        run.wait(_PATIENCE_SECONDS, lambda: run.fault_at is not None)
        run.wait(seconds_after_fault)
    run.check_faults_fired()
    _say(textwrap.indent(run.outcomes[0].output.rstrip(), "  "))
    return run


def _show_hang(run: Run) -> None:
    peer, culprit = run.outcomes
    _say(f"  rank 1 {culprit}")
    if peer.status == "hung":
        _say(
            f"  rank 0 {peer}: no error after {_HUNG_AFTER_SECONDS:.0f} s. "
            "Gloo's default timeout is 30 minutes."
        )
    else:
        _say(f"  rank 0 {peer}")


def _show_catches(catches: list[_Catch], fault_at: float) -> bool:
    """Show what each rank caught. Returns whether the process group worked afterwards."""
    for rank, catch in enumerate(catches):
        delay_ms = 1000 * (catch.time - fault_at)
        _say(f"  rank {rank} caught torch.OutOfMemoryError {delay_ms:.0f} ms after the fault")

    totals = [catch.total for catch in catches]
    group_works = totals == [3, 3]
    state = "still works" if group_works else "is broken"
    _say(f"  The group {state}: an all_reduce of 1 and 2 gave {totals}.")
    _say(f"\nThe error, as rank 0 has it\n{textwrap.indent(catches[0].message, '  ')}")
    return group_works


def _show_killed_rank() -> bool:
    """Returns False if the run was tried, and has not ended on the undisturbed bits."""
    obstacle = killed_rank.obstacle()
    if obstacle is not None:
        _say(f"  That is left out, since {obstacle}.")
        return True
    # A launched process has torch imported already, and hosts the store of this job.
    launched = launch(_train_with_kill, ranks=1, backend=None, timeout=3 * _PATIENCE_SECONDS)
    ((text, has_survived),) = launched.values()
    _say(textwrap.indent(text, "  "))
    return bool(has_survived)


class _Catch(NamedTuple):
    """What one rank saw when it caught the error."""

    time: float
    """When the rank caught the error, by ``time.monotonic``."""
    message: str
    total: float
    """The result of an all-reduce that the rank made afterwards."""


def _train_unguarded() -> None:
    training = _Training()
    for number in range(_STEPS):
        training.step(number)


def _train_guarded() -> _Catch | None:
    """Returns None if no error came."""
    import torch

    training = _Training()
    try:
        for number in range(_STEPS):
            with agreed(training.model, name="step"):
                training.step(number)
    except torch.OutOfMemoryError as error:
        caught_at = time.monotonic()
        total = torch.tensor(torch.distributed.get_rank() + 1.0)
        torch.distributed.all_reduce(total)
        return _Catch(caught_at, str(error), total.item())
    return None


def _train_retrying() -> float:
    """Returns the largest difference from the weights of a run with no fault."""
    import torch

    training = _Training()
    for number in range(_STEPS):
        for attempt in attempts(training.model, retry=torch.OutOfMemoryError):
            with attempt:
                training.step(number, attempt.split)

    undisturbed = _Training()
    with contextlib.redirect_stdout(None):
        for number in range(_STEPS):
            undisturbed.step(number)

    pairs = zip(training.model.parameters(), undisturbed.model.parameters(), strict=True)
    return float(max((weight - expected).abs().max().item() for weight, expected in pairs))


def _train_with_kill() -> tuple[str, bool]:
    """Returns what to show, and whether all has gone well."""
    import torch

    from collsafe.cli.killed_rank import launching

    store = launching.host_store(launching.LOOPBACK)
    plan = launching.Plan(store.host, store.port, _RANKS, "gloo")
    devices = dict.fromkeys(range(_RANKS), torch.device("cpu"))
    ending = launching.run(plan, devices, 2 * _PATIENCE_SECONDS)
    if ending.problem is not None:
        return f"{''.join(ending.outputs.values())}That has failed: {ending.problem}.", False

    # torch may have printed warnings too.
    lines = ending.outputs[0].splitlines()
    lines = [line for line in lines if line.startswith(("step ", "collsafe: "))]
    survivor = ending.results[0]
    lines += [
        f"Rank 0 kept its process, and waited {survivor.longest_pause:.1f} s for a new rank 1.",
        "On both ranks, the weights and the optimizer are bit-identical to those of a run with no "
        f"kill: {survivor.digest} and {survivor.undisturbed_digest}.",
    ]
    return "\n".join(lines), True


def _in_one_piece(batch: Any) -> list[tuple[Any, float]]:
    return [(batch, 1.0)]


class _Training:
    """A small DDP model, with its optimizer and this rank's data. All instances start alike."""

    def __init__(self) -> None:
        import torch
        from torch import nn

        torch.manual_seed(0)
        layers = nn.Sequential(
            nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        )
        self.model = nn.parallel.DistributedDataParallel(layers)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)

        torch.manual_seed(1 + torch.distributed.get_rank())
        self._batches = torch.randn(_STEPS, 256, 16)

    def step(
        self, number: int, split: Callable[[Any], Iterable[tuple[Any, float]]] = _in_one_piece
    ) -> None:
        """Train on one batch, and print the loss.

        ``split`` cuts the batch into pieces, and gives each piece's share of the loss.
        """
        from torch.nn.functional import mse_loss

        losses = []
        for inputs, share in split(self._batches[number]):
            wanted = inputs[:, :4].sum(1, keepdim=True)
            loss = mse_loss(self.model(inputs), wanted) * share
            loss.backward()
            losses.append(loss.item())
        self._optimizer.step()
        self._optimizer.zero_grad()

        line = f"step {number}: loss {sum(losses):.3f}"
        if len(losses) > 1:
            line += f", in {len(losses)} pieces"
        print(line)
