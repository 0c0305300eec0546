"""The script of each rank. Its arguments are its starter's process id, a device and a backend."""

from __future__ import annotations

import sys

from collsafe._runtime.signals import relay

if __name__ == "__main__":
    starter_pid, device, backend = sys.argv[1:]
    relay.die_with(int(starter_pid))

    # With the import of torch this process becomes a supervisor, and a worker goes on from here.
    from collsafe.cli.killed_rank import training

    training.main(device, backend)
