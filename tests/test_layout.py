"""The folders show the design: who may import whom, and what may depend on a file's place."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

from collsafe._protocol import machine
from collsafe._runtime.cpython.interrupt import is_protected

ROOT = Path(__file__).parent.parent
PUBLIC_MODULES = ["blocks", "finite", "loops", "replicas", "rescues", "retries", "watchdog"]
PUBLIC_MODULES += ["replays", "spikes", "stepping"]

# Each part of the package, with the parts that it stands on. It may import those, and whatever
# they may import. A file belongs to the part with the longest name that its own begins with.
STANDS_ON = {
    "__main__": ["cli"],
    "cli": ["_program"],
    "_program": ["__init__"],
    "__init__": ["testing"],
    "testing": ["integrations"],
    "integrations": ["integrations._transformers", "integrations._lightning"],
    "integrations._transformers": ["integrations._shared"],
    "integrations._lightning": ["integrations._shared"],
    "integrations._shared": ["public"],
    "public": ["_course"],
    "_course": ["_respawn"],
    "_respawn": ["_uneven"],
    "_uneven": ["_recovery"],
    "_recovery": ["_kept", "_checks"],
    "_kept": ["_step"],
    "_checks": ["_step.inventory"],
    "_step": ["_step.tracking"],
    "_step.tracking": ["_step.restore", "_batches"],
    "_step.restore": ["_step.inventory"],
    "_step.inventory": ["_frameworks", "_backends"],
    "_frameworks": ["_torch.tap"],
    "_backends": ["_torch.catch_up"],
    "_torch.catch_up": ["_torch.tap"],
    "_torch.tap": ["_torch.device"],
    "_torch.device": ["_torch"],
    "_torch": ["_store"],
    "_store": ["_runtime"],
    "_batches": ["_runtime"],
    "_runtime": ["_runtime.cpython", "_protocol.membership", "_settings"],
    "_protocol.membership": ["_protocol.diagnosis"],
    "_runtime.cpython": ["_protocol"],
    "_settings": ["_protocol", "_runtime.launchers", "_run_options"],
    "_run_options": [],
    "_runtime.launchers": [],
    "_protocol.diagnosis": ["_protocol"],
    "_protocol": ["errors", "_trace", "_imports"],
    "errors": [],
    "_trace": [],
    "_imports": [],
}


def module_name(path):
    """Such as ``_store.vote``, or ``_store.__init__`` for a folder's own file."""
    return ".".join(path.relative_to(ROOT / "collsafe").with_suffix("").parts)


TREES = {
    module_name(path): ast.parse(path.read_text()) for path in (ROOT / "collsafe").rglob("*.py")
}


def is_within(module, *parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def part_of(module):
    if module in PUBLIC_MODULES:
        return "public"
    return max((part for part in STANDS_ON if is_within(module, part)), key=len)


def may_import(part):
    allowed = {part}
    for below in STANDS_ON[part]:
        allowed |= may_import(below)
    return allowed


def imported_names(module):
    """Also those that are imported in functions, and those for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    """Those of collsafe's own."""
    for name in imported_names(module):
        package, *path = name.split(".")
        if package == "collsafe":
            # The last word is a file, a folder, or a name that one of those defines.
            candidates = [path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]]
            yield next(found for found in map(".".join, candidates) if found in TREES)


def test_a_part_imports_only_what_it_stands_on():
    upwards = [
        f"{module} imports {imported}"
        for module in TREES
        for imported in set(imported_modules(module))
        if part_of(imported) not in may_import(part_of(module))
    ]
    assert upwards == []


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(imported_modules(module)) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_module_is_imported_by_a_name_that_mypy_cannot_follow():
    by_name = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and is_path_of_a_module(node.value)
    ]
    assert by_name == []


def is_path_of_a_module(value):
    """The name of a private module, as a string: mypy cannot check it, and a move would miss it."""
    if not isinstance(value, str):
        return False
    name = value.removeprefix("collsafe.")
    return name in TREES and "." in name and "_" in [word[0] for word in name.split(".")]


def test_no_module_asks_for_the_name_of_its_folder():
    asking = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id == "__package__"
    }
    assert asking <= {"cli.report.page"}  # Its template lies beside it.


@pytest.mark.parametrize(
    ("part", "barred"),
    [("_protocol", {"torch", "os", "socket", "time", "threading"}), ("_store", {"torch"})],
)
def test_the_protocol_does_no_io_and_the_store_knows_no_torch(part, barred):
    modules = [module for module in TREES if is_within(module, part)]
    packages = {name.partition(".")[0] for module in modules for name in imported_names(module)}
    assert modules and packages & barred == set()


def test_only_the_state_machine_writes_its_state():
    fields = {*machine.BlockExit.__slots__, "exit", "depth", "at_exit", "is_abandoned"}
    fields |= {"health", "ended", "aborted"}
    writers = {
        module
        for module, tree in TREES.items()
        if is_within(module, "_protocol", "_runtime", "_store", "_torch", "_backends")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in fields
    }
    assert writers == {"_protocol.machine"}


def test_only_one_file_knows_cuda():
    knowing = {
        module
        for module, tree in TREES.items()
        if not is_within(module, "testing")  # It starts NCCL.
        for node in ast.walk(tree)
        if {getattr(node, "attr", None), getattr(node, "value", None)} & {"cuda", "is_cuda"}
    }
    assert knowing <= {"_torch.device.cuda"}


CHANGING_HOW_SIGNALS_ARE_TAKEN = {
    "signal.signal",
    "signal.set_wakeup_fd",
    "signal.siginterrupt",
    "signal.pthread_sigmask",
    "faulthandler.enable",
    "faulthandler.register",
    "faulthandler.unregister",
}


def dotted_names(module):
    """What the module imports, and each attribute that it takes of a plain name."""
    yield from imported_names(module)
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def test_only_one_file_installs_signal_handlers():
    installing = {
        module
        for module in TREES
        if not is_within(module, "cli", "testing")  # They start processes of their own.
        if CHANGING_HOW_SIGNALS_ARE_TAKEN.intersection(dotted_names(module))
    }
    assert installing == {
        "_runtime.signals.handlers",
        "_runtime.signals.relay",  # A supervisor runs none of the program's code.
    }


def declared_protection(module):
    """The value that the module gives to ``__protected__``, or None."""
    for node in TREES[module].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__protected__":
            return ast.literal_eval(node.value)
    return None


def has_functions(module):
    return any(isinstance(node, ast.FunctionDef) for node in ast.walk(TREES[module]))


def test_each_module_of_the_core_says_whether_it_is_protected():
    core = ("_runtime", "_store", "_torch", "_backends", "_frameworks", "_step", "_recovery")
    silent = [
        module
        for module in TREES
        if is_within(module, *core) and has_functions(module)
        if declared_protection(module) is None
    ]
    assert silent == []


def test_no_module_that_wraps_the_users_loop_is_protected():
    wrapping = [module for module in TREES if is_within(module, "integrations", "cli", "testing")]
    assert [module for module in wrapping + PUBLIC_MODULES if declared_protection(module)] == []


@pytest.mark.parametrize("name", ["collsafe._recovery.moved", "collsafe.integrations.moved"])
@pytest.mark.parametrize("is_marked", [False, True])
def test_the_mark_decides_on_protection_and_the_folder_does_not(name, is_marked):
    namespace = {"__name__": name, "__protected__": is_marked}
    exec("def call(function):\n    return function()", namespace)
    assert namespace["call"](lambda: is_protected(sys._getframe())) is is_marked


def test_a_users_module_cannot_have_the_mark():
    namespace = {"__name__": "train", "__protected__": True}
    exec("def call(function):\n    return function()", namespace)
    assert not namespace["call"](lambda: is_protected(sys._getframe()))
