"""The warm interpreter: import the modules once, and then fork for each client.

Usage: ``server.py SOCKET MODULES...``. It ends at the end of its standard input.

For each client it forks a keeper, and the keeper forks the process that runs the script. That one
returns all the way to the end of this file, so that the interpreter shuts down as after any script.
The keeper tells the client the script's process id and then its exit status, each on a line.
"""

import atexit
import builtins
import contextlib
import gc
import importlib
import importlib.machinery
import io
import marshal
import os
import runpy
import select
import signal
import site
import socket
import sys
import types
import warnings

STDIN = 0
POLL_SECONDS = 0.01
LINGER_SECONDS = 30
"""How long a script's own children may outlive it. Some have a last report to write."""


def preload(modules):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules:
            importlib.import_module(name)
    # Older versions of torch make a directory on import, which every fork would try to remove.
    instantiator = sys.modules.get("torch.distributed.nn.jit.instantiator")
    if hasattr(instantiator, "_TEMP_DIR"):
        instantiator._TEMP_DIR.cleanup()
    gc.freeze()  # So that a fork's first collection does not touch, and so copy, every page.
    atexit.register(gc.unfreeze)  # Or Triton's bindings report their frozen objects as leaks.


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The child uses no other thread.
        return os.fork()


def serve(socket_path):
    """Accept clients. It returns only in a keeper, with the connection to its client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that keepers need no reaping.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        print("ready", end="", flush=True)
        os.dup2(2, 1)  # This closes the pipe, which the starter reads to its end.
        while True:
            readable, _, _ = select.select([listener, STDIN], [], [])
            if STDIN in readable:
                os._exit(0)
            client, _ = listener.accept()
            if fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return client
            client.close()


def keep(client):
    """Fork the script's process. It returns only in that one, with the client's request."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client.makefile("rb") as incoming:
        request = marshal.load(incoming)

    pid = fork()
    if pid == 0:
        os.setsid()
        with client:
            client.sendall(b"%d\n" % os.getpid())  # Only now is there a group to signal.
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return request

    try:
        for stream in streams:
            os.close(stream)
        watch(pid, client)
    finally:
        # The script has not been reaped, so its id cannot have passed to another process.
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os._exit(0)


def watch(pid, client):
    """Report the script's exit status. It returns at once if the client or the tests have gone."""
    while True:
        ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ending is not None:
            break
        # Neither sends anything more, so they become readable only by closing.
        closed, _, _ = select.select([client, STDIN], [], [], POLL_SECONDS)
        if closed:
            return

    status = ending.si_status
    if ending.si_code != os.CLD_EXITED:
        status = -status
    client.sendall(b"%d\n" % status)
    select.select([STDIN], [], [], LINGER_SECONDS)


def adopt(directory, environment):
    """Take on what a new interpreter would have found at its start."""
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)

    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [os.path.abspath(entry) for entry in entries if entry]
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()

    # Each has cached what it found in the server, or would repeat the other forks' numbers.
    sys.modules["tempfile"].tempdir = None
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def set_buffering(is_unbuffered):
    """Give standard output the buffering that the command asks for."""
    binary = open(1, "wb", buffering=0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    sys.stdout = io.TextIOWrapper(binary, sys.stdout.encoding, write_through=is_unbuffered)
    sys.__stdout__ = sys.stdout
    sys.stderr.reconfigure(write_through=is_unbuffered)


def run_main(arguments):
    """Run a script, or with ``-m`` a module, in a new ``__main__``."""
    main = types.ModuleType("__main__")
    main.__builtins__ = builtins
    sys.modules["__main__"] = main

    if arguments[0] == "-m":
        sys.argv[:] = ["-m", *arguments[2:]]
        sys.path.insert(0, os.getcwd())
        sys.modules.pop(arguments[1], None)  # runpy warns of a module that is imported already.
        runpy._run_module_as_main(arguments[1])
        return

    path = os.path.abspath(arguments[0])
    sys.argv[:] = arguments
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.__file__ = path
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(main.__loader__.get_data(path), path, "exec"), vars(main))


def report_uncaught(error):
    """Do what the interpreter does with an error that nothing has caught."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals is globals():
        entry = entry.tb_next
    error.__traceback__ = entry
    sys.last_type = type(error)
    sys.last_value = sys.last_exc = error
    sys.last_traceback = entry
    sys.excepthook(type(error), error, entry)


def main():
    socket_path, *modules = sys.argv[1:]
    del sys.path[0]  # This file's folder.
    preload(modules)
    client = serve(socket_path)
    arguments, directory, environment = keep(client)

    adopt(directory, environment)
    is_unbuffered = bool(environment.get("PYTHONUNBUFFERED"))
    if arguments[0] == "-u":
        is_unbuffered = True
        del arguments[0]
    set_buffering(is_unbuffered)

    try:
        run_main(arguments)
    except Exception as error:
        uncaught = error
    else:
        return
    report_uncaught(uncaught)  # Outside the handler, so that the hook sees no error in flight.
    sys.exit(1)


if __name__ == "__main__":
    main()
