"""Prints what a program can use of collsafe, as JSON. ``released.json`` is its output for 0.3.0."""

import argparse
import importlib
import inspect
import json

import collsafe
from collsafe import rescues, retries, testing

COMMANDS = ("demo", "run", "report", "status", "drill", "selftest")

# A program is handed these, although ``collsafe`` does not export them.
HANDED_OUT = {
    "collsafe.retries.Attempt": retries.Attempt,
    "collsafe.rescues.RescueInfo": rescues.RescueInfo,
}

# The manual says which clause catches an error, what is a Step, and that outcomes are a list.
DOCUMENTED_BASES = (BaseException, collsafe.Step, list)


def parameters(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        found.append([parameter.name, parameter.kind.name, default])
    return found


def members(name, kind):
    """The public bases, fields and methods of a class, each with its parameters or None."""
    for base in kind.__mro__[1:-1]:
        is_private = base.__module__.startswith("collsafe._") and base is not collsafe.Step
        if issubclass(base, DOCUMENTED_BASES) and not is_private:
            yield f"{name} is a {base.__name__}", None
    found = dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))
    found.update(inspect.getmembers(kind, lambda member: not inspect.ismethoddescriptor(member)))
    for key, member in found.items():
        if not key.startswith("_"):
            yield f"{name}.{key}", parameters(member) if inspect.isfunction(member) else None


def names():
    """The parameters of each public name, or None for what is not called."""
    for module in (collsafe, testing):
        for key in module.__all__:
            name = f"{module.__name__}.{key}"
            value = getattr(module, key)
            yield name, parameters(value)
            if inspect.isclass(value):
                yield from members(name, value)
    for name, kind in HANDED_OUT.items():
        yield from members(name, kind)


def flags():
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"collsafe.cli.{command}").add_arguments(parser)
        for flag in parser._option_string_actions:
            yield f"collsafe {command} {flag}", None


def surface():
    return dict([*names(), *flags()])


if __name__ == "__main__":
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items()]
    print("{", ",\n".join(lines), "}", sep="\n")
