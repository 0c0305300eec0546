"""Train under ``steps`` with a kill, then once more in a plain loop, and post both digests."""

from __future__ import annotations

import hashlib
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn

from collsafe import steps
from collsafe.cli.killed_rank import KILLED_IN_STEP
from collsafe.cli.killed_rank.results import Board, Result

__plays_user__ = True

_STEPS = 6


def main(device_name: str, backend: str) -> None:
    board = Board(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    try:
        device = _take_device(device_name)
    except Exception as error:
        board.post_obstacle(f"a second process cannot use the device {device_name} ({error})")
        raise
    dist.init_process_group(backend, device_id=None if device.type == "cpu" else device)

    is_to_die = dist.get_rank() == dist.get_world_size() - 1 and board.killed_pid() is None
    disturbed = _Training(device)
    longest_pause = disturbed.train_in_steps(board if is_to_die else None)

    undisturbed = _Training(device)
    for batch in undisturbed.batches:
        undisturbed.step(batch)

    digests = (disturbed.digest(), undisturbed.digest())
    result = Result(dist.get_world_size(), os.getpid(), *digests, longest_pause)
    board.post_result(dist.get_rank(), result)
    dist.barrier()
    dist.destroy_process_group()


def _take_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
        torch.zeros(1, device=device)  # A card in exclusive mode refuses only now.
    return device


class _Training:
    """A small DDP model, with its optimizer and this rank's data. All instances start alike.

    With dropout and Adam, the bits depend on the dead rank's random state and on the optimizer's.
    """

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self._layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(), nn.Linear(64, 1))
        self._model = nn.parallel.DistributedDataParallel(self._layers.to(device))
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=0.03)
        self._device = device

        torch.manual_seed(1 + dist.get_rank())
        self.batches = list(torch.randn(_STEPS, 256, 16))

    def train_in_steps(self, board_of_victim: Board | None) -> float:
        """Print each step's loss, and return the longest pause. With a board, die on the way."""
        pauses = []
        last_step_at = time.monotonic()
        for step in steps(self.batches, self._model, self._optimizer):
            if board_of_victim is not None and step.index == KILLED_IN_STEP:
                first_weight = next(self._layers.parameters())
                first_weight.register_hook(lambda _: _die(board_of_victim))
            with step as batch:
                loss = self.step(batch)
            if step.error is None:
                print(f"step {step.index}: loss {loss:.3f}", flush=True)
                if step.index:  # The first has waited for the set-up.
                    pauses.append(time.monotonic() - last_step_at)
                last_step_at = time.monotonic()
        return max(pauses)

    def step(self, batch: torch.Tensor) -> float:
        inputs = batch.to(self._device)
        loss = nn.functional.mse_loss(self._model(inputs), inputs[:, :4].sum(1, keepdim=True))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def digest(self) -> str:
        """A short hash of the bits of the weights and of the optimizer's state."""
        hasher = hashlib.blake2b(digest_size=4)
        for weight in self._layers.parameters():
            state = self._optimizer.state[weight]
            for tensor in (weight, *(state[name] for name in sorted(state))):
                if not tensor.isfinite().all():
                    raise ValueError("The weights or the optimizer's state are not finite.")
                hasher.update(bytes(tensor.detach().cpu().flatten().view(torch.uint8).tolist()))
        return hasher.hexdigest()


def _die(board: Board) -> None:
    board.post_killed_pid(os.getpid())
    os.kill(os.getpid(), signal.SIGKILL)
