"""Write notes as entries. Whatever the disk or the device does, training goes on.

A thread does the writing, and the step's thread waits a short time for it. While one such thread is
stuck no other starts, so a disk that hangs is waited for only once.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence

from collsafe._kept import entry, folder, random_state
from collsafe._kept.entry import Circumstances
from collsafe._kept.notes import Note
from collsafe._protocol.causes import message_of
from collsafe._protocol.text import first_line, printable
from collsafe._settings import log

__protected__ = True

_thread: threading.Thread | None = None


def write(
    notes: Sequence[Note],
    earlier_paths: Mapping[bytes, str],
    place: str,
    circumstances: Circumstances,
    share: float,
    seconds: float,
) -> None:
    """Give each note an entry in the folder ``place``, and set its ``path`` if that has worked.

    A batch whose digest is in ``earlier_paths`` gets the entry that it has already.
    ``share`` is the part of the folder's limits that may be used. It waits at most ``seconds``.
    """
    global _thread
    if _thread is not None and _thread.is_alive():
        _warn_once(place, "the writing of an earlier one still hangs")
        return
    states = [random_state.of_note(note) for note in notes]
    is_late = threading.Event()

    def write_all() -> None:
        try:
            for note, state in zip(notes, states, strict=True):
                if earlier_paths:
                    note.digest = entry.digest_of(note.outline)
                    if note.digest in earlier_paths:
                        note.path = earlier_paths[note.digest]
                        continue
                name = folder.new_name(circumstances.step, circumstances.rank)
                path = os.path.join(os.path.abspath(os.path.expanduser(place)), name)
                with folder.adding(path, share) as file:
                    note.digest = entry.write(file, circumstances, note.outline, state)
                note.path = path
                if is_late.is_set():
                    log.warning("collsafe: a batch was kept late, in %s", printable(path))
        except folder.Full as full:
            for_whom = "" if share == 1 else " for steps that are retried"
            _warn_once(place, f"{full}{for_whom}. Remove the entries that you no longer need")
        except Exception as error:
            reason = getattr(error, "strerror", None) or first_line(message_of(error))
            _warn_once(place, reason or type(error).__name__)

    _thread = threading.Thread(target=write_all, name="collsafe-keep", daemon=True)
    try:
        _thread.start()
    except RuntimeError:
        _warn_once(place, "no thread can be started")
        return
    _thread.join(seconds)
    if _thread.is_alive():
        is_late.set()
        _warn_once(place, f"writing it takes more than {seconds:g} s")


@functools.cache
def _warn_once(place: str, reason: str) -> None:
    log.warning(
        "collsafe: a batch was not kept in %s: %s. This is reported once.",
        printable(place),
        printable(reason),
    )
