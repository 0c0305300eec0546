"""How collsafe ends a process that cannot go on."""

import contextlib
import subprocess
import sys

from collsafe._runtime.ending import EXIT_STATUS

PROGRAM = """
import array, fcntl, os, termios
from collsafe._protocol import timing
from collsafe._runtime import ending

def abort():
    unread = array.array("i", [0])
    fcntl.ioctl(2, termios.FIONREAD, unread)
    os.write(1, b"%d unread" % unread[0])

timing.FLUSH_WAIT = 60
ending.before_exit.append(abort)
ending.end_process("why" * 1000)
"""


def test_the_launcher_reads_the_reason_before_the_job_is_aborted():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], bufsize=0, **pipes) as process:
        first = process.stderr.read(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)  # This launcher is slow.
        output, rest = process.communicate(timeout=60)
    assert (first + rest, output) == (b"why" * 1000 + b"\n", b"0 unread")
    assert process.returncode == EXIT_STATUS
