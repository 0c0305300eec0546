"""Helpers for tests that run on real ranks."""

import contextlib
import functools
import importlib
import itertools
import os
import random
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn

from collsafe.testing import _launch, _server

from .. import warm
from ..contract.wires import device, until
from ..contract.wires import fails as fails
from ..tracing import Recorded, listen

needs_fsdp2_to_average = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="on Gloo, this torch's FSDP2 sums the gradients"
)


def check_groups(*groups):
    """The next collectives on the world and on these groups give the right values."""
    for group in (dist.group.WORLD, *groups):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        ranks = dist.get_process_group_ranks(group)
        total = torch.full((3,), dist.get_rank() + 1.0, device=device())
        dist.all_reduce(total, group=group)
        assert total.tolist() == [sum(ranks) + len(ranks)] * 3
        gathered = [None] * len(ranks)
        dist.all_gather_object(gathered, dist.get_rank(), group=group)
        assert gathered == ranks


def store():
    return dist.distributed_c10d._get_default_store()


def signal_peers(name):
    store().set(f"test/{name}", "1")


def await_peer(name):
    until(lambda: store().check([f"test/{name}"]))


def start_anew():
    """Make the default group again, as after an unrecoverable error."""
    backend, rank, size = dist.get_backend(), dist.get_rank(), dist.get_world_size()
    start_anew.base = getattr(start_anew, "base", None) or store()
    own = dist.PrefixStore(f"life{start_anew.base.add(f'test/lives/{rank}', 1)}", start_anew.base)
    dist.destroy_process_group()
    dist.init_process_group(backend, store=own, rank=rank, world_size=size)


def issued(ranks, count=1, name="issued"):
    """Returns once each of ``ranks`` has called ``announce_issues(count)`` and issued that many
    operations.
    """
    for rank in ranks:
        await_peer(f"{name}/{rank}/{count}")


def announce_issues(name="issued"):
    """Tell peers of each operation that this rank issues from now on, so that a failure can wait
    for it.
    """
    own_store, numbers = store().clone(), itertools.count(1)
    announce_issues.stop()
    announce_issues.stop = listen(
        Recorded, lambda _: own_store.set(f"test/{name}/{dist.get_rank()}/{next(numbers)}", "1")
    )


announce_issues.stop = lambda: None


def others(rank):
    return [other for other in range(dist.get_world_size()) if other != rank]


def make_model(buffers=True):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(16) if buffers else nn.Identity()
    layers = nn.Linear(8, 16), norm, nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    return nn.Sequential(*layers).to(device())


def ddp(model=None, **options):
    return nn.parallel.DistributedDataParallel(
        model or make_model(), bucket_cap_mb=0.0005, **options
    )


def fsdp(model=None, mesh=None, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = model or make_model(buffers=False)
    mesh = mesh or init_device_mesh(device(), (dist.get_world_size(),))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def batch(step):
    rows = torch.randn(6, 8, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
    return rows.to(device(), non_blocking=True)


@functools.cache
def _server_with(modules):
    for name in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)  # A server preloads only what its launcher has imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_server, "_PRELOADED_IF_USED", modules)
        return _server.Server.spawn()


def launch_preloaded(modules, function, *arguments, **options):
    """``launch``, on ranks in which the modules of these names are imported already.

    A plain ``launch`` preloads only torch, and each rank then takes seconds to import transformers,
    Lightning or DeepSpeed. Each tuple of names has a server of its own.
    """
    with pytest.MonkeyPatch.context() as patch:
        if modules and not warm.IS_OFF:
            patch.setattr(_launch, "_shared_server", _server_with(modules))
        return _launch.launch(function, *arguments, **options)


def launch_for_stack(name, function, *arguments, **options):
    """``launch``, with DeepSpeed preloaded if the stack of that name uses it."""
    modules = ("pytest", "accelerate", warm.WITH_DEEPSPEED) if "zero" in name else ()
    return launch_preloaded(modules, function, *arguments, **options)


def free_port():
    """Below those that the system hands out, so that no connection takes it before its server has
    started.
    """
    for port in random.SystemRandom().sample(range(10_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def write_script(directory, text, name="train.py"):
    path = directory / name
    path.write_text(textwrap.dedent(text))
    return path


def environment(**extra):
    base = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    return {**os.environ, **base, **{name: str(value) for name, value in extra.items()}}


def run(*command, timeout=120, cwd=None, python=sys.executable, **variables):
    """Runs ``python *command``, and kills all that it started if it overruns."""
    with start(*command, cwd=cwd, python=python, **variables) as process:
        return finish(process, timeout)


@contextlib.contextmanager
def start(*command, cwd=None, python=sys.executable, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [python, *map(str, command)]
    with subprocess.Popen(
        arguments, env=environment(**variables), cwd=cwd, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                # So that a launcher ends its workers, which have groups of their own.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


@contextlib.contextmanager
def loaded_cores(all_of_them):
    with contextlib.ExitStack() as load:
        for _ in range(os.cpu_count() if all_of_them else 1):
            load.enter_context(start("-c", "while True: pass"))
        yield


def finish(process, timeout=120):
    out, err = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run_bare(*command, ranks=2, timeout=120, python=None, **variables):
    """Ranks with nothing but environment variables: no launcher is there to end the job.

    They start warm. For new interpreters, pass ``python=sys.executable``.
    """
    variables |= {
        "python": python or warm.python(),
        "WORLD_SIZE": ranks,
        "MASTER_PORT": free_port(),
    }
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(start(*command, RANK=rank, **variables)) for rank in range(ranks)
        ]
        return [finish(process, timeout) for process in processes]


def torchrun(*command, ranks=2, python=None, **options):
    """The real torchrun. It and its ranks start warm, unless ``python`` is ``sys.executable``."""
    python = python or warm.python()
    options |= {"python": python, "PYTHON_EXEC": python}
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return run(
        *launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *command, **options
    )


def noise(text):
    """Output, less the line with which older versions of Gloo greet their peers."""
    return [
        line
        for line in text.splitlines()
        if line.strip() and "peer ranks" not in line and "[Gloo]" not in line
    ]
