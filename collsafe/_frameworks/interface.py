"""What an adapter can be asked: ``Framework`` for a wrapper, and ``Driver`` for a driver."""

from __future__ import annotations

import abc
import enum
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from collsafe._protocol.messages import Fact

if TYPE_CHECKING:
    import torch

__protected__ = True


class Served(NamedTuple):
    """The parameters that a collective gathers or reduces."""

    names: tuple[str, ...] = ()
    """The parameters' names, the same on all of the collective's ranks. Empty if unknown."""
    module: object = None
    """The module that holds these parameters, if it holds no others."""
    unit: str = ""
    """That module's name."""


Reader = Callable[[FrameType], Served]
"""A function that reads, from the frame of a framework's function, what its collectives are for."""


class Holding(enum.IntEnum):
    """How much of a model one rank has."""

    PART = 0
    """Only some of the weights."""
    WEIGHTS = 1
    """All weights, but only a part of the optimizer's state."""
    ALL = 2


class Copy(NamedTuple):
    """Values that must be equal on all ranks of a process group."""

    group: Any
    name: str
    weight: torch.Tensor
    values: torch.Tensor | None = None
    """The part of ``weight`` that must be equal. None stands for all of it."""


class Framework:
    """The adapter for one kind of wrapper. An instance stands for one wrapper in one step.

    A class or function of a framework is named as ``module:name``, so that nothing is imported.
    """

    kind: ClassVar[str]
    """The name of the wrapper's class."""
    entries: ClassVar[Mapping[str, Sequence[str]]]
    """The *entries*, which are the methods through which a step runs the wrapper, by class."""
    entries_without_pass: ClassVar[Collection[str]] = ()
    """Those of the entries that run neither a forward nor a backward pass."""
    updates: ClassVar[Mapping[str, str]] = {}
    """By class: the method that updates the weights on all ranks.

    It is needed only where an update is more than the step of a torch optimizer.
    """
    serves: ClassVar[Mapping[str, Reader]] = {}
    """By function: how to tell what the collectives beneath it are for."""
    covers_inner: ClassVar[bool] = False
    """Whether an instance also stands for the wrappers of its kind that lie inside its wrapper."""
    shard_attribute: ClassVar[str | None] = None
    """The attribute of a parameter that holds this rank's shard, if the framework empties it."""
    backward_method: ClassVar[str | None] = None
    """The wrapper's method that takes a loss and runs backward, if it has one."""
    syncs_buffers: ClassVar[bool] = False
    """Whether an entry may overwrite the model's buffers with those of another rank."""
    discard_takes_collectives: ClassVar[bool] = False
    """Whether ``discard`` talks to other ranks, so that all must take wrappers in one order."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.key = ""
        """Tells this wrapper's facts from those of other wrappers."""

    # At any time

    @staticmethod
    def wrapper_of(owner: Any, args: Sequence[Any]) -> Any:
        """The wrapper that is run when an entry of ``owner`` is called with ``args``."""
        return owner

    def is_ready(self) -> bool:
        """False in the midst of the wrapper's constructor, and once its group is gone."""
        return True

    def spans(self) -> Iterable[object]:
        """The groups and meshes of the wrapper's collectives. None stands for all ranks."""
        return [None]

    def is_stateless(self) -> bool:
        """Whether a forward pass without gradients leaves nothing behind in the wrapper."""
        return False

    def weights(self) -> Iterable[torch.Tensor]:
        """The weights that the wrapper shares with other ranks."""
        parameters: Iterable[torch.Tensor] = self.wrapper.parameters()
        return parameters

    def shapes(self) -> object:
        """A value that, with the names of its modules, tells the wrapper from others.

        The value must not depend on what is gathered just now. It is None if the ranks hold
        different modules.
        """
        return [tuple(parameter.shape) for parameter in self.wrapper.parameters()]

    def moves(self, weight: torch.Tensor) -> bool:
        """Whether the wrapper gathers and frees this weight, so that its address means nothing."""
        return False

    def shards(self) -> Iterable[torch.Tensor]:
        """Weights that stay in one place, and that the wrapper's modules do not always show."""
        return ()

    def masters(self) -> Iterable[torch.Tensor]:
        """The wrapper's own copies of weights, on which its optimizer steps.

        Their gradients are left to ``discard``.
        """
        return ()

    def gathered(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The named parameters that this one module runs in place of its shards.

        They get this rank's own gradients, before any reduction.
        """
        return ()

    def view_slots(self) -> Iterable[tuple[torch.nn.Module, str]]:
        """The modules and names under which this one module shows its parts of gathered copies.

        What is registered there changes from pass to pass, and ``shards`` has the weights.
        """
        return ()

    def holding(self) -> Holding:
        """How much of the model this rank has, supposing that the wrapper spans all ranks."""
        return Holding.PART

    def limit(self, after_backward: bool) -> str:
        """Why no step of this setup can be put back exactly, or "". All ranks must answer alike."""
        return ""

    def unused_parameters(self) -> Iterable[str]:
        """The parameters that the last backward pass left out, which kept it from being reduced.

        Another thread asks this while the wrapper's own is waiting for peers.
        """
        return ()

    # Replicas

    def copies(self) -> Iterable[Copy]:
        """The weights that are equal on several ranks between steps, apart from DTensors."""
        return ()

    def buffer_copies(self) -> Iterable[Copy]:
        """The buffers that are equal on several ranks once the wrapper has synced them."""
        return ()

    def is_compared_after_failure(self) -> bool:
        """Whether the ranks compare the copies whenever they have discarded a step."""
        return False

    def model_name(self) -> str:
        """The name that comes before those of the copies in messages."""
        return type(self.wrapper).__name__

    def skips_averaging(self) -> bool:
        """Whether the pass that is beginning leaves each rank with gradients of its own.

        An update on such gradients makes the copies differ, and is meant to.
        """
        return False

    # Only with ``syncs_buffers``

    def will_sync_buffers(self) -> bool:
        """Whether the entry that is being called overwrites the buffers."""
        return False

    def sync_state(self) -> object:
        """What decides whether the next pass syncs the buffers."""
        return None

    def set_sync_state(self, state: object) -> None:
        """Go back to what ``sync_state`` has returned."""

    # Going back to before several steps, or into the place of another process

    def rewind_limit(self) -> str:
        """Why that cannot be done exactly, or ""."""
        return f"a model under {type(self.wrapper).__name__} has state that only its rank knows"

    def settle(self) -> None:
        """Do now what the wrapper has put off until its next forward pass. All ranks call it."""

    def place(self) -> object:
        """What ``return_to`` needs, as plain values. It is asked between passes, in every step."""
        return None

    def forget_place(self) -> None:
        """A step has failed, so that nothing which ``place`` has cached holds any more."""

    def return_to(self, place: Any) -> None:
        """Bring the wrapper to a ``place``, from wherever it is. All ranks call it."""

    def drop_gradients(self) -> None:
        """Drop those that ``gradients`` gives."""

    # In a step

    def save(self) -> None:
        """Remember what ``discard`` has to go back to.

        It is called before the wrapper first runs in each step, and anew after an update. So it
        must be cheap.
        """

    def running(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Take note that one of the entries is being called."""

    def gradients(self) -> Iterable[torch.Tensor | None]:
        """The gradients that the wrapper holds apart from its parameters' ``grad``.

        The caller asks only whether all are zero, so one tensor may stand for many.
        """
        return ()

    def scales_loss(self) -> bool:
        """Whether the wrapper has a loss scaler, which drops an update that overflows."""
        return False

    def amid_micro_batch(self) -> AbstractContextManager[object]:
        """A context for each piece but the last. In it the wrapper must not count or update."""
        return nullcontext()

    # After a failure, when no collective is open

    def facts(self) -> Iterable[Fact]:
        """What the other ranks need to know of this one."""
        return ()

    def obstacle(self, facts: Collection[Fact]) -> str:
        """Why this one step cannot be put back, or "". ``facts`` are those of all ranks."""
        return ""

    def release(self) -> None:
        """Bring the wrapper to its state between passes, so that a checkpoint can be saved.

        It keeps the gradients, and must take no collective.
        """

    def discard(self, facts: Collection[Fact]) -> None:
        """Put the wrapper back, after ``release``.

        With ``BACKWARD`` among the facts, its parameters have already lost their ``grad``.
        """

    def rewind(self) -> None:
        """Take note, after ``discard``, that the same step is to be tried again."""


CountListener = Callable[[object, Callable[[], None]], None]
"""Called with a driver that is about to count a micro-batch, and a function that undoes that."""


class Driver(abc.ABC):
    """The adapter for one kind of driver. An instance stands for one driver in one block."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver

    # For all drivers of the kind, whether or not a target names them

    @staticmethod
    @abc.abstractmethod
    def is_driver(target: object) -> bool:
        """Whether an instance of this adapter can stand for the target."""

    @staticmethod
    @abc.abstractmethod
    def means_all_ranks(target: object) -> bool:
        """Whether the target is an object of the framework that only stands for the job."""

    @staticmethod
    @abc.abstractmethod
    def follow(listener: CountListener) -> None:
        """Have the drivers report each count. This is called often, always with one listener."""

    @staticmethod
    @abc.abstractmethod
    def amid_micro_batch() -> AbstractContextManager[object]:
        """A context for each piece but the last, in which no driver counts or updates."""

    @staticmethod
    @abc.abstractmethod
    def announce_no_update() -> Callable[[], None]:
        """Have the drivers show that a step has not updated. Returns a function to undo this."""

    # For one driver

    @abc.abstractmethod
    def members(self) -> list[object]:
        """The driver's models and optimizers. It may gain more while the block is open."""

    @abc.abstractmethod
    def other_state(self) -> list[object]:
        """What else it would put into a checkpoint, such as schedulers."""

    @abc.abstractmethod
    def count(self) -> Any:
        """Where it is in its window, as plain values."""

    @abc.abstractmethod
    def set_count(self, count: Any) -> None:
        """Go back to what ``count`` has returned."""

    @abc.abstractmethod
    def limit(self) -> str:
        """Why no step of this setup can be put back, or ""."""

    @abc.abstractmethod
    def save(self) -> None:
        """Remember the count at the block's entry."""

    @abc.abstractmethod
    def end(self) -> None:
        """Take note of the block's exit."""

    @abc.abstractmethod
    def facts(self) -> Iterable[Fact]:
        """What the other ranks need to know of the count."""

    @abc.abstractmethod
    def discard(self, facts: Collection[Fact]) -> None:
        """Put the count back, given the facts of all ranks."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Prepare, after ``discard``, for the same step to be tried again."""


def class_named(name: str) -> Any:
    """The class ``module:name``, if the program has imported it.

    Otherwise the result is an empty tuple, which is false, and of which nothing is an instance.
    """
    module_name, _, class_name = name.partition(":")
    return getattr(sys.modules.get(module_name), class_name, ())


def first_limit(framework_name: str, features: Mapping[str, object]) -> str:
    """The text of ``limit`` for the first of the features that is in use, or ""."""
    for feature, is_used in features.items():
        if is_used:
            return f"{framework_name} with {feature} cannot be put back exactly"
    return ""


def steps_in_backward(weights: Iterable[torch.Tensor]) -> bool:
    """Whether torch has been told to update any of the weights during backward."""
    return any(hasattr(weight, "_in_backward_optimizers") for weight in weights)
