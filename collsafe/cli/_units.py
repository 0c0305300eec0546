"""Durations, sizes, counts and times, as people read them."""

from __future__ import annotations

import time

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def duration(seconds: float) -> str:
    """Such as ``40 ms``, ``0.5 s``, ``90 s``, ``30 min``, ``1 h 45 min`` or ``3 d 4 h``."""
    if seconds < 0.0005:
        return "0 s"
    if seconds < 0.0995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 2 * _MINUTE:
        return f"{seconds:.0f} s"

    hours, minutes = divmod(round(seconds / _MINUTE), 60)
    if not hours:
        return f"{minutes} min"
    if seconds < 2 * _DAY:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    days, hours = divmod(round(seconds / _HOUR), 24)
    return f"{days:,} d {hours} h" if hours else f"{days:,} d"


def size(byte_count: float) -> str:
    """Such as ``512 B``, ``2.5 GiB`` or ``71 GiB``."""
    power = 0
    while byte_count >= 999.5 and power < len(_SIZE_UNITS) - 1:
        byte_count /= 1024
        power += 1
    decimals = 1 if power and byte_count < 9.95 else 0
    return f"{byte_count:.{decimals}f} {_SIZE_UNITS[power]}"


def counted(number: int, noun: str) -> str:
    """The number with its noun, such as ``1 job`` or ``1,200 jobs``."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def times(number: int) -> str:
    """Such as ``once``, ``twice`` or ``3 times``."""
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")


def moment(seconds_since_1970: float) -> str:
    """The date and time in the reader's zone, such as ``2026-12-29 10:44:53 CET``."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds_since_1970))
