"""One process behaves as many do."""

import math
import pickle
import traceback
from datetime import timedelta

import pytest
import torch

import collsafe

from .awkward import AWKWARD

BLOCKS = [collsafe.agree_raise, collsafe.agreed]


@pytest.mark.parametrize("block", BLOCKS)
def test_the_error_is_both_classes(block):
    original = torch.OutOfMemoryError("CUDA out of memory.\nSecond line")
    with pytest.raises(torch.OutOfMemoryError) as info, block(name="step"):
        raise original
    error = info.value
    assert isinstance(error, collsafe.RankError)
    assert (error.ranks, error.recoverable, error.updated, error.__cause__) == ([0], True, False, original)
    assert error.args == (str(error),)
    assert str(original) in str(error)


def test_a_healthy_step():
    with collsafe.agreed(torch.nn.Linear(1, 1), timeout=math.inf) as step:
        pass
    assert (step.skipped, step.error) == (False, None)


def test_a_skipped_step():
    model = torch.nn.Linear(1, 1)
    with collsafe.agreed(model, skip=ValueError) as step:
        model(torch.ones(1)).backward()
        raise ValueError
    assert (step.skipped, step.gradients_dropped, step.error.ranks, model.weight.grad) == (True, True, [0], None)


@pytest.mark.parametrize(("make", "base", "text"), AWKWARD)
def test_awkward_exceptions(make, base, text):
    with pytest.raises(base) as info, collsafe.agree_raise():
        raise make()
    assert text in "".join(traceback.format_exception(type(info.value), info.value, None, chain=False))
    copy = pickle.loads(pickle.dumps(info.value))
    assert (type(copy), str(copy), copy.ranks) == (type(info.value), str(info.value), [0])


def test_a_class_defined_in_a_function():
    class Local(Exception):
        pass

    with pytest.raises(Local), collsafe.agree_raise():
        raise Local


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_exits_stay_what_they_are(kind):
    with pytest.raises(kind) as info, collsafe.agree_raise():
        raise kind
    assert type(info.value) is kind


def test_a_closed_generator_leaves_its_block_quietly():
    def numbers():
        with collsafe.agree_raise():
            yield 1

    generator = numbers()
    assert next(generator) == 1
    generator.close()


def test_a_decorated_function_may_call_itself():
    @collsafe.agreed(timeout=timedelta(minutes=1))
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert factorial(4) == 24


@pytest.mark.parametrize(
    ("misuse", "kind", "advice"),
    [
        (lambda: collsafe.agree_raise(3).__enter__(), TypeError, "a ProcessGroup, a DeviceMesh, .* not int"),
        (lambda: collsafe.agree_raise("step").__enter__(), TypeError, "write name='step'"),
        (lambda: collsafe.agree_raise([torch.nn.ReLU(), 1]).__enter__(), TypeError, "list of modules"),
        (lambda: collsafe.agree_raise(lambda: None), TypeError, "needs parentheses"),
        (lambda: collsafe.agree_raise()(lambda: (yield)), TypeError, "Put a with statement inside"),
        (lambda: collsafe.agreed(skip=ValueError)(print), TypeError, "A decorator cannot skip"),
        (lambda: collsafe.agreed(skip=KeyboardInterrupt), TypeError, "subclasses of Exception"),
        (lambda: collsafe.agreed(skip="oom"), TypeError, "subclasses of Exception"),
        (lambda: collsafe.agreed(max_skips=-1), ValueError, "max_skips must be"),
        (lambda: collsafe.guard(torch.nn.ReLU()), TypeError, "guard takes a DeepSpeedEngine"),
        (lambda: collsafe.agree_raise(name=1), TypeError, "name must be a string"),
        (lambda: collsafe.agree_raise(timeout="5"), TypeError, "seconds or a timedelta"),
        (lambda: collsafe.agree_raise(timeout=0), ValueError, "more than 0"),
        (lambda: collsafe.agree_raise(timeout=math.nan), ValueError, "more than 0"),
    ],
)
def test_misuse(misuse, kind, advice):
    with pytest.raises(kind, match=advice):
        misuse()


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [("COLLSAFE_TIMEOUT", "soon", ValueError), ("COLLSAFE_STRICT", "2", ValueError), ("WORLD_SIZE", "2", RuntimeError)],
)
def test_an_error_names_the_variable_behind_it(name, value, kind, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=name), collsafe.agree_raise():
        pass
