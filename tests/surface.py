"""Prints what a program can use of collsafe, as JSON. ``released.json`` is its output for 0.1.0."""

import argparse
import importlib
import inspect
import json

import collsafe
from collsafe import testing


def parameters(function):
    def default(each):
        return None if each.default is each.empty else repr(each.default)

    return [[each.name, each.kind.name, default(each)] for each in inspect.signature(function).parameters.values()]


def names():
    """The parameters of each, or None for what is not called."""
    for module in (collsafe, testing):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name, parameters(value)
            if not inspect.isclass(value):
                continue
            yield from (
                (f"{name} is a {base.__name__}", None) for base in value.__mro__[1:-1] if base.__name__[0] != "_"
            )
            members = dict.fromkeys(getattr(value, "__dataclass_fields__", ()))
            members.update(inspect.getmembers(value, lambda each: not inspect.ismethoddescriptor(each)))
            for key, member in members.items():
                if not key.startswith("_"):
                    yield f"{name}.{key}", parameters(member) if inspect.isfunction(member) else None


def flags():
    for command in ("demo", "run", "drill"):
        importlib.import_module(f"collsafe.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
        yield from ((f"collsafe {command} {flag}", None) for flag in parser._option_string_actions)


def surface():
    return dict([*names(), *flags()])


if __name__ == "__main__":
    print("{", ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items()), "}", sep="\n")
