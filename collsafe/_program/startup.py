"""A dormant process: wait for a sign that it is a rank, and only then load the rest of collsafe.

Launchers, a loader's workers and a compiler's helpers all come through here, and many of them
import torch. So that import wakes only a process that a launcher has given a rank. Any other wakes
when it calls ``init_process_group``, or imports mpi4py.

Nothing here may import a module before it is needed, not even one of the standard library's.
"""

from __future__ import annotations

import os
import sys

from collsafe import _run_options
from collsafe._imports import after_import
from collsafe._program import unwatched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from collsafe._program.endings import Endings

_FRAMEWORKS = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "deepspeed.runtime.engine",
    "deepspeed.runtime.pipe.engine",
)
"""The modules that define trainers and engines."""
_TAKEN_RANK = "_COLLSAFE_TAKEN_RANK"
"""A rank sets this to its ``RANK``, since its own children inherit that and are no ranks."""

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")

_has_started = False
_endings: Endings | None = None
"""None while the process is dormant."""
_tripwires: list[_Tripwire] = []


def start() -> None:
    """Begin to wait for the signs. A second call does nothing."""
    global _has_started
    if _has_started:
        return
    _has_started = True
    after_import("torch", _on_torch)
    after_import("mpi4py.MPI", wake)
    after_import("multiprocessing.process", _follow_children)
    for module_name in _FRAMEWORKS:
        after_import(module_name, _on_framework)
    unwatched.warn_at_exit_of_first_process()


def wake(may_fork: bool = False, is_spawned: bool = False) -> Endings:
    """Watch this process's program from now on, and return what is to be told of its end.

    ``may_fork`` says that the program has not used torch yet, even if that is imported.
    ``is_spawned`` says that ``torch.multiprocessing.spawn`` is about to run a rank's function.
    """
    global _endings
    if _endings is not None:
        return _endings
    from collsafe import _settings
    from collsafe._program.endings import Endings
    from collsafe._program.watch import Watch

    settings = _settings.read()
    watch = Watch(settings.timeout, settings.strict)
    _endings = Endings(watch)
    while _tripwires:
        _tripwires.pop().remove()
    if not settings.disable:
        _endings.hook_interpreter()
        may_fork = may_fork or "torch" not in sys.modules
        after_import("torch", lambda: watch.supervise(may_fork, is_spawned))
        after_import("torch", watch.start_on_torch)
        after_import("mpi4py.MPI", watch.start_on_mpi)
    return _endings


def _on_torch() -> None:
    if _is_asked_to_guard():
        _hook_first_update(_warn_of_own_loop)
    if _run_options.RESPAWN.text():
        _hook_first_update(_warn_of_lone_process)
    rank = os.environ.get("RANK")
    is_new_rank = rank and rank != os.environ.get(_TAKEN_RANK)
    if rank:
        os.environ[_TAKEN_RANK] = rank
    # The child of a spawn imports the program's modules first. It wakes at its function.
    is_early = _run_options.RESPAWN.text() and _is_child_of_multiprocessing()
    if (is_new_rank or _may_need_supervisor()) and not is_early:
        wake(may_fork=True)
    elif _endings is None and sys.modules["torch"].distributed.is_available():
        _tripwires.append(_Tripwire("init_process_group", wakes=True))
        _tripwires.append(_Tripwire("destroy_process_group", wakes=False))


def _may_need_supervisor() -> bool:
    """A launcher or a wrapper may have had the same variables, and have imported torch too.

    So any process counts until one has joined a job. A needless supervisor does no harm.
    """
    has_rank = any(os.environ.get(name) for name in _RANK_VARIABLES)
    return bool(_run_options.RESPAWN.text()) and has_rank and not unwatched.is_below_rank()


def _is_child_of_multiprocessing() -> bool:
    """It reads its work from a pipe, which a second fork would find empty."""
    return any(word.startswith("from multiprocessing.") for word in sys.orig_argv)


class _Tripwire:
    """Stands for a function of ``torch.distributed`` while the process is dormant.

    The program may import it by name, and so keep it. It then leads to whatever has taken its
    place, which is the function as ``Watch`` has wrapped it.
    """

    def __init__(self, name: str, *, wakes: bool) -> None:
        import functools

        self._name = name
        self._home = sys.modules["torch.distributed.distributed_c10d"]
        self._original = getattr(self._home, name)
        self._is_removed = False

        @functools.wraps(self._original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if wakes:
                wake()
            successor = getattr(self._home, name) if self._is_removed else self._original
            return successor(*args, **kwargs)

        self._function = function
        self._swap(self._original, function)

    def remove(self) -> None:
        # If another library has wrapped it at its home, then what is there leads back to here.
        self._is_removed = getattr(self._home, self._name) is self._function
        self._swap(self._function, self._original)

    def _swap(self, old: object, new: object) -> None:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("torch.distributed") and vars(module).get(self._name) is old:
                setattr(module, self._name, new)


def _follow_children() -> None:
    """Have a child of ``multiprocessing`` tell of its end, which no hook of Python's can see."""
    process_class = sys.modules["multiprocessing.process"].BaseProcess
    bootstrap = process_class._bootstrap

    def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if _run_options.RESPAWN.text():
            _supervise_if_spawned(process)
        vars(process)["run"] = _telling_of_its_end(process.run)
        return bootstrap(process, *args, **kwargs)

    process_class._bootstrap = _bootstrap


def _supervise_if_spawned(process: Any) -> None:
    """Have a child of ``torch.multiprocessing.spawn`` wake just before the program's function."""
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn":
        return
    function, *other_arguments = process._args

    def wake_and_call(*args: Any) -> Any:
        wake(may_fork=True, is_spawned=True)
        return function(*args)

    process._args = (wake_and_call, *other_arguments)


def _telling_of_its_end(plain_run: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        try:
            plain_run()
        except BaseException as error:
            if _endings is not None:
                _endings.end_child(error)
            raise
        if _endings is not None:
            _endings.end_child(None)

    return run


# The options that guard. They serve a process that trains alone too.


def _is_asked_to_guard() -> bool:
    return any(option.text() for option in _run_options.FOR_GUARD)


def _on_framework() -> None:
    if _is_asked_to_guard() or _run_options.RESPAWN.text():
        from collsafe._program import guards

        guards.install()


def _warn_of_own_loop() -> bool:
    from collsafe._program import guards

    return guards.warn_of_own_loop()


def _warn_of_lone_process() -> bool:
    """A process that has woken says by itself why ``--respawn`` cannot help."""
    if _endings is None and not unwatched.is_below_rank():
        from collsafe._program import watch

        watch.warn_of_lone_process()
    return True


def _hook_first_update(warn: Callable[[], bool]) -> None:
    """Call ``warn`` after each update, until it returns True."""
    torch = sys.modules["torch"]
    is_awaited = [True]

    def after_update(*arguments: object) -> None:
        # The hook stays, since torch is in the midst of its table of hooks.
        if torch.compiler.is_compiling() or not is_awaited[0]:
            return
        is_awaited[0] = not warn()

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_update)
