"""Whether a lock on a file is seen by the other hosts that have the file."""

from __future__ import annotations

import os
from pathlib import Path

__protected__ = True

_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "ceph")
_EXPORTABLE_FILE_SYSTEMS = ("ext4", "xfs", "zfs")
"""A server of NFS holds its clients' locks on these."""
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock"}


def shares_locks(descriptor: int) -> bool:
    """True only for a file on a file system that is known to share its locks."""
    device = os.fstat(descriptor).st_dev
    try:
        table = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    return is_sharing_mount(table, f"{os.major(device)}:{os.minor(device)}")


def is_sharing_mount(table: str, device: str) -> bool:
    """Look up a device, such as ``0:53``, in the text of ``/proc/self/mountinfo``."""
    for line in table.splitlines():
        mount, _, file_system = line.partition(" - ")
        if mount.split()[2:3] != [device] or not file_system:
            continue
        words = file_system.split()
        kind = words[0]
        options = words[-1].split(",")
        is_known = kind in _NETWORK_FILE_SYSTEMS + _EXPORTABLE_FILE_SYSTEMS
        return is_known and _LOCAL_LOCK_OPTIONS.isdisjoint(options)
    return False
