"""Plant a fault in the real code, to show that the simulation can find it."""

import inspect
import textwrap


def faulty_code(function, right, wrong):
    """Compile the function with the wrong text in place of the right one."""
    source = textwrap.dedent(inspect.getsource(function)).removeprefix("@property\n")
    assert source.count(right) == 1
    source = "from __future__ import annotations\n" + source.replace(right, wrong)
    scope = {}
    exec(source, function.__globals__, scope)
    return scope[function.__name__].__code__
