"""The words of errors and log lines, which people search for and scripts match.

``released_texts.json`` holds those of 0.3.0. After a change of wording that is meant, write it anew
with ``python -m tests.multiproc.test_released_texts``, and name the change in the changelog.
"""

import contextlib
import json
import logging
import math
import re
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import collsafe
from collsafe.testing import launch

from .support import batch, ddp

RELEASED = Path(__file__).with_name("released_texts.json")
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def fail_on_last_rank(kind=ValueError):
    if dist.get_rank() == dist.get_world_size() - 1:
        raise kind("bad batch")


def model_and_optimizer():
    model = ddp()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def step(model, optimizer, number=0):
    model(batch(number)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@scenario
def raised():
    with collsafe.agree_raise(name="load"):
        fail_on_last_rank()


@scenario
def too_many_skips():
    model, _ = model_and_optimizer()
    for _ in range(2):
        with collsafe.agreed(model, name="step", skip=ValueError, max_skips=1):
            fail_on_last_rank()


@scenario
def retried_then_raised():
    model, _ = model_and_optimizer()
    for attempt in collsafe.attempts(model, retry=MemoryError, tries=2):
        with attempt:
            fail_on_last_rank(MemoryError)


@scenario
def retry_refused():
    model, _ = model_and_optimizer()
    model(batch(0)).mean().backward()
    for attempt in collsafe.attempts(model, retry=MemoryError):
        with attempt:
            model(batch(1)).mean().backward()
            raise MemoryError("bad batch")


@scenario
def failed_in_the_update():
    model, optimizer = model_and_optimizer()

    def fail(*_):
        raise ValueError("bad batch")

    optimizer.register_step_post_hook(fail)
    with collsafe.agreed(model, skip=ValueError):
        step(model, optimizer)


@scenario
def changed_weight():
    model, _ = model_and_optimizer()
    with collsafe.agreed(model, skip=ValueError), torch.no_grad():
        model.module[0].weight.add_(1)
        raise ValueError("bad batch")


@scenario
def non_finite():
    with collsafe.agree_raise():
        is_last = dist.get_rank() == dist.get_world_size() - 1
        collsafe.check_finite(loss=torch.tensor(math.nan if is_last else 1.0))


def rescued_with(save, spoil=False):
    model, optimizer = model_and_optimizer()
    with collsafe.rescue(save, model):
        step(model, optimizer)
        if spoil:
            model.module[0].bias.data[0] = math.nan
        fail_on_last_rank()


@scenario
def rescued():
    rescued_with(lambda info: None)


@scenario
def save_failed():
    rescued_with(lambda info: 1 / 0)


@scenario
def nothing_to_save():
    rescued_with(lambda info: None, spoil=True)


@scenario
def bad_skip():
    collsafe.agreed(skip="oom")


@scenario
def bad_max_skips():
    collsafe.agreed(max_skips=-1)


@scenario
def bad_target():
    collsafe.agree_raise(len)


@scenario
def bad_option():
    collsafe.attempts(retry=MemoryError, skips=ValueError)


@scenario
def bad_save():
    collsafe.rescue(torch.nn.Linear(1, 1))


def without_particulars(text):
    """Leaves out what depends on the machine and on line numbers."""
    text = re.sub(r"(?m)^Traceback \(most recent call last\):\n(?:  .*\n)+", "[traceback]\n", text)
    text = re.sub(r"\w+\.py:\d+", "[line]", text)
    return text.replace(f" on {socket.gethostname()} ", " on [host] ")


@contextlib.contextmanager
def logged_lines():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(without_particulars(record.getMessage()))
    logging.getLogger("collsafe").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("collsafe").removeHandler(handler)


def texts_of(name, size):
    def in_rank():
        assert dist.get_world_size() == size
        with logged_lines() as lines, pytest.raises(Exception) as caught:
            SCENARIOS[name]()
        error = caught.value
        return {
            "class": type(error).__name__,
            "error": without_particulars(str(error)).splitlines(),
            "recoverable": getattr(error, "recoverable", None),
            "intact": getattr(error, "intact", None),
            "log": lines,
        }

    return list(launch(in_rank, size).values())


# A bad argument is refused before any peer is asked.
CASES = [(name, 1) for name in SCENARIOS]
CASES += [(name, 2) for name in SCENARIOS if not name.startswith("bad_")]


@pytest.mark.parametrize(("name", "size"), CASES)
def test_the_words_are_those_of_the_release(name, size):
    assert texts_of(name, size) == json.loads(RELEASED.read_text())[f"{name} on {size}"]


if __name__ == "__main__":
    from . import test_released_texts as importable  # The ranks look the scenarios up by module.

    found = {f"{name} on {size}": importable.texts_of(name, size) for name, size in CASES}
    RELEASED.write_text(json.dumps(found, indent=1) + "\n")
