"""The private interfaces of ``torch.distributed`` and of the dispatcher that collsafe uses.

They are kept together so that a new release of torch breaks one file. What is assumed of them is
checked in ``tests/test_torch_internals.py``.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from collsafe._runtime.cpython import frames
from collsafe._runtime.patches import Patch, replace

__protected__ = True
__may_wait_for_device__ = True

_F = TypeVar("_F", bound=Callable[..., Any])

Wrap = Callable[[Any], Any]
"""Takes one of torch's functions, and returns the function to put in its place."""

_bindings: Any = torch._C._distributed_c10d


# The dispatcher

KEYS_AFTER_TAP = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
"""The dispatch keys that follow ``BackendSelect``, which is where the tap's kernels sit."""
META_KEY = torch._C.DispatchKey.Meta

# A kernel gets groups and works "boxed", as script objects. These return the usual Python objects.
unbox_group: Callable[[Any], dist.ProcessGroup] = dist.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work | None] = dist.Work.unbox


class Operator(NamedTuple):
    """An operator in the dispatcher's ``c10d`` namespace."""

    name: str
    overload: Any
    """torch's callable for it."""
    argument_names: list[str]


def c10d_operators() -> Iterator[Operator]:
    """Yield every ``c10d`` operator that this version of torch has."""
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "c10d":
            continue
        packet_name, _, overload_name = name.partition(".")
        packet = getattr(torch.ops.c10d, packet_name)
        overload = getattr(packet, overload_name or "default")
        argument_names = [argument.name for argument in overload._schema.arguments]
        yield Operator(name, overload, argument_names)


def redispatcher_of(operator: Operator) -> Callable[..., Any]:
    """Return the C++ behind the operator's ``redispatch``, which saves a Python call each time."""
    return operator.overload._handle.redispatch_boxed  # type: ignore[no-any-return]


def reduction_of(boxed: Any) -> int | None:
    """Return the number of a boxed ``ReduceOp``, or None on torch 2.8, which does not show it."""
    try:
        # ``boxed.op`` would first fail as an attribute, at twice the cost.
        return boxed._get_method("op")()  # type: ignore[no-any-return]
    except RuntimeError:
        return None


accelerator_stream: Callable[[int], torch.Stream] = torch._C._accelerator_getStream
"""Returns this thread's stream on the accelerator of that index, as a generic ``torch.Stream``."""


# Dynamo and autograd


def never_compiled(function: _F, nor_its_callees: bool = True) -> _F:
    """Keep Dynamo out of a function that runs in the midst of compiled code.

    With ``nor_its_callees``, Dynamo also stays out of all that the function calls. Returns the
    function to use.
    """
    eval_frame: Any = getattr(torch._C._dynamo, "eval_frame", None)
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        # The public function has the same effect, but is only the fallback since it imports Dynamo.
        disabled: _F = torch.compiler.disable(function, recursive=nor_its_callees)
        return disabled

    actions = eval_frame._FrameAction
    for_callees = actions.SKIP if nor_its_callees else actions.DEFAULT
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, for_callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_compiled
def is_traced() -> bool:
    """Whether the compiler is tracing the caller.

    ``is_compiling`` cannot be called directly beneath compiled code, since it would itself be
    compiled, and always return True.
    """
    return torch.compiler.is_compiling()


def may_round_products() -> bool:
    """Whether the program lets a device multiply matrices of float32 at a lower precision."""
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:
        return True  # torch refuses to answer once the precision is set for one kind of device.


backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Returns a number that tells one backward pass from the next, or ``NO_BACKWARD``."""
NO_BACKWARD = -1


def in_backward() -> bool:
    """Whether this thread is running a part of a backward pass."""
    return backward_id() != NO_BACKWARD


# Process groups and their backends


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def registered_groups() -> list[dist.ProcessGroup]:
    """Return the process groups that ``torch.distributed`` has made and not yet destroyed."""
    return list(distributed_c10d._world.pg_names)


def backend_of(group: dist.ProcessGroup, device: str) -> Any:
    """Return the backend that serves the group's tensors on a type of device, or None."""
    try:
        backend = group._get_backend(torch.device(device))
    except RuntimeError:
        return None
    # At the debug level DETAIL, torch puts a checking wrapper around the real backend.
    return getattr(backend, "wrapped_pg", backend)


def backend_name(backend: Any) -> str:
    """Return a name such as ``gloo`` or ``nccl``."""
    if backend is None:
        return "unknown"
    return str(backend.name()).lower()


def backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """Return the group's backends by name. One that serves several devices is listed once."""
    by_name = {}
    for device in group._device_types:
        backend = backend_of(group, device.type)
        by_name[backend_name(backend)] = backend
    return by_name


def timeout_of(backend: Any) -> float:
    """Return a backend's own timeout in seconds, or infinity if it shows none."""
    try:
        return float(backend.options._timeout.total_seconds())
    except AttributeError:
        return math.inf


def error_of(backend: Any) -> str | None:
    """Return the kind of error that a backend's watchdog has found, such as ``COMM_ERROR``."""
    try:
        name: str = backend.get_error().name
    except (AttributeError, RuntimeError):
        return None  # The backend does not tell.
    return None if name == "SUCCESS" else name


def error_of_work(work: Any) -> str | None:
    """Like ``error_of``, for a completed work. After an error, NCCL's work counts as completed.

    The error shows on the work at once, but on the backend only after the watchdog's next round.
    """
    try:
        outcome = work.get_future_result()
        name: str = _bindings.WorkResult(outcome.value()).name if outcome.done() else "SUCCESS"
    except (AttributeError, RuntimeError):
        return None
    return None if name == "SUCCESS" else name


def gloo_context_count(backend: Any) -> int:
    """Return how many sets of connections a Gloo backend has: one for each network interface.

    A send or receive chooses its context by its tag.
    """
    try:
        return max(1, len(backend.options._devices))
    except (AttributeError, TypeError):
        return 1


# Operations


def new_options(class_name: str) -> Any:
    """Make an object such as ``AllreduceOptions``. ``torch.distributed`` exports only some."""
    return getattr(_bindings, class_name)()


def work_of_future(future: torch.futures.Future[Any]) -> dist.Work:
    work: dist.Work = _bindings._create_work_from_future(future)
    return work


def premultiplied_sum() -> Any:
    """Return the reduction ``PREMUL_SUM``, with a factor of one."""
    return _bindings._make_nccl_premul_sum(1.0)


def source_of(work: dist.Work) -> int:
    """Return the group rank that a finished receive from any source has heard from."""
    return int(work._source_rank())


def batch(group: dist.ProcessGroup, device: torch.device) -> AbstractContextManager[object]:
    """Return a context whose operations on the group are launched together, at its end."""
    return distributed_c10d._coalescing_manager(group, device)


def end_batch(group: dist.ProcessGroup, device: torch.device) -> dist.Work | None:
    """Launch what the backend has held back for the group's open batch, and return its work."""
    return group._end_coalescing(device)


def forget_deferred_operations() -> None:
    """Drop the operations that ``_coalescing_manager`` has only noted, to issue them at its end."""
    distributed_c10d._world.pg_coalesce_state.clear()


# Patches


def wrap_batches(wrap_start: Wrap, wrap_end: Wrap) -> None:
    """Wrap the methods of a process group that start and end a batch."""
    replace(Patch.BATCHES, dist.ProcessGroup, "_start_coalescing", wrap_start)
    replace(Patch.BATCHES, dist.ProcessGroup, "_end_coalescing", wrap_end)


def wrap_group_creation(wrap: Wrap) -> None:
    """Wrap what ``new_group`` and ``split_group`` call to do their work.

    The patches lie behind the public functions, so they also take effect if the program has
    imported those functions earlier.
    """
    # ``new_group`` looks this helper up at each call.
    _wrap_everywhere(Patch.GROUPS, "_new_group_with_tag", wrap)

    # ``split_group`` is a decorator's wrapper, whose closure holds the function that splits.
    split_group: Any = distributed_c10d.split_group
    for cell in split_group.__closure__ or ():
        if cell.cell_contents is split_group.__wrapped__:
            replace(Patch.GROUPS, cell, "cell_contents", wrap)


def wrap_initialisation(start: Wrap, end: Wrap) -> None:
    """Wrap ``init_process_group`` with ``start``, and ``destroy_process_group`` with ``end``."""
    _wrap_everywhere(Patch.INITIALISATION, "init_process_group", start)
    _wrap_everywhere(Patch.INITIALISATION, "destroy_process_group", end)


def wrap_store_creation(wrap: Wrap) -> None:
    """Wrap the function that makes the ``TCPStore`` for ``env://`` and ``tcp://``."""
    # The package's attribute of the same name is a function.
    home = sys.modules["torch.distributed.rendezvous"]
    replace(Patch.HOSTING, home, "_create_c10d_store", wrap)


def collective_count(group: dist.ProcessGroup | None) -> int:
    """Return how many collectives a group has had, or 0 if its back end does not count them.

    None stands for the default group.
    """
    counted: Any = group or dist.group.WORLD
    try:
        return int(counted._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def after_initialisation(callback: Callable[[], None]) -> None:
    """Have ``callback`` called whenever ``init_process_group`` has returned."""

    def wrap(initialise: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(initialise)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            result = initialise(*args, **kwargs)
            callback()
            return result

        return init_process_group

    _wrap_everywhere(Patch.JOINING, "init_process_group", wrap)


def _wrap_everywhere(patch: Patch, function_name: str, wrap: Wrap) -> None:
    """Wrap a function in every module of ``torch.distributed`` that has a reference to it."""
    original = getattr(distributed_c10d, function_name)
    wrapper = wrap(original)  # The modules share it, so that a later patch finds them all again.
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("torch.distributed"):
            continue
        if vars(module).get(function_name) is original:
            replace(patch, module, function_name, lambda _: wrapper)


def wrap_registrations(wrap: Wrap) -> None:
    """Wrap the methods by which a backend is given memory to work in directly."""
    base_class = _bindings.Backend
    for backend_class in (base_class, *base_class.__subclasses__()):
        for method_name in ("register_mem_pool", "allocate_tensor"):
            if method_name in vars(backend_class):
                replace(Patch.REGISTERED_MEMORY, backend_class, method_name, wrap)


def wrap_symmetric_memory(note_group: Callable[[str], None]) -> None:
    """Arrange to call ``note_group`` with the name of each group that is given symmetric memory.

    The name comes with the allocation or with the rendezvous. All of torch's Python code, FSDP2's
    included, does both through the class ``_SymmetricMemory``.
    """
    memory_class = getattr(_bindings, "_SymmetricMemory", None)
    position_of_name = {"empty_strided_p2p": 4, "rendezvous": 1}

    def wrap(position: int, original: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_call(*args: Any, **kwargs: Any) -> Any:
            name = args[position] if position < len(args) else kwargs.get("group_name")
            if isinstance(name, str):
                note_group(name)
            return original(*args, **kwargs)

        return never_compiled(note_and_call)

    for method_name, position in position_of_name.items():
        if hasattr(memory_class, method_name):
            wrap_method = functools.partial(wrap, position)
            replace(Patch.REGISTERED_MEMORY, memory_class, method_name, wrap_method)


# Names that are looked for on a thread's stack

PYTHON_API = distributed_c10d.__name__
"""The module that defines ``dist.all_reduce`` and the like."""
DDP_BUFFER_SYNC = "_sync_module_buffers"
"""The method of DDP that is on the stack while it broadcasts buffers."""
SYNC_OF_WEIGHTS = "torch.distributed.utils"
"""The module through which a wrapper's constructor broadcasts the weights."""
WAIT_TENSOR = "wait_tensor"
"""The operator by which a functional collective is waited for."""
RUN_BACKWARD = "run_backward"
"""The autograd engine's method that a thread is in during backward."""


def is_ddp_acting_on_result(module_name: str, function_name: str) -> bool:
    """Whether this function calls DDP's C++ code that issues a collective and uses the result."""
    if module_name == "torch.nn.parallel.distributed":
        return function_name in ("_pre_forward", "_distributed_broadcast_coalesced")
    return module_name == SYNC_OF_WEIGHTS or function_name == "settle"  # That is the adapter's.


class BroadcastObjects(NamedTuple):
    """The list that ``broadcast_object_list`` was given, and the size of each item's pickle."""

    objects: list[object]
    sizes: list[int]


def objects_being_broadcast(frame: FrameType) -> BroadcastObjects | None:
    """None unless a caller is ``broadcast_object_list``, and has sent the sizes already."""
    for caller in frames.walk(frame):
        is_torchs = frames.module_of(caller) == PYTHON_API
        if is_torchs and caller.f_code.co_name == "broadcast_object_list":
            variables: dict[str, Any] = frames.variables(caller)
            objects = variables["object_list"]
            if "object_tensor" in variables:
                # The source may give a tuple, which nobody can fill.
                objects = objects if isinstance(objects, list) else list(objects)
                return BroadcastObjects(objects, variables["object_sizes_tensor"].tolist())
    return None
