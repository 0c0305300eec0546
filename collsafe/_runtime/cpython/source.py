"""Read the user's source code around a line, for the statements that can send ranks different ways.

When ranks wait for each other, the reason is often in plain sight: a branch that only one rank
takes, a loop that one has left early, or an exception that one has caught. ``around`` finds such
statements, and ``collsafe._protocol.hints`` turns them into advice. The search goes by names and by
the shape of the code, so it only guesses. Each rank reads only its own files.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from collsafe._protocol import hints
from collsafe._protocol.messages import Source, Statement
from collsafe._runtime.cpython import frames

__protected__ = True

_WORDS_FOR_A_RANK = (
    {"rank"},
    {"is", "main"},
    {"is", "master"},
    {"is", "primary"},
    {"main", "process"},
    {"master", "process"},
    {"process", "index"},
    {"process", "zero"},
    {"global", "zero"},
)
"""Words that together make a rank test: ``rank == 0``, ``is_main_process``, ``is_global_zero``."""
_MODULE_CALL = "_call_impl"
"""The function through which torch calls every ``nn.Module``."""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.While)
_MAX_FRAMES = 24


class _Fork(NamedTuple):
    """A statement at which ranks may part."""

    kind: str
    """``hints.LOOP``, ``hints.FOR_ONE_RANK`` or ``hints.TRY``."""
    node: ast.stmt


def around(frame: FrameType | None) -> Source:
    """Where a stack is in the user's code, and which statements around that may part the ranks."""
    functions = []
    statements: list[Statement] = []
    for code, line in _users_lines(frame):
        functions.append((f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}", line))
        statements += _statements_around(code.co_filename, line)
    return Source(tuple(functions), tuple(statements))


def looped_over(filename: str, line: int) -> set[str]:
    """The variables that the ``with`` block at that line loops over anew in each turn of a loop.

    Variables that are assigned in the ``for`` loop around the block are left out, since they are
    new in each turn. If no ``for`` loop is around the block, the result is empty.
    """
    path = _path_to(filename, line)
    with_statement = path[-1]
    outer_loops = [node for node in path if isinstance(node, ast.For)]
    if not outer_loops or not isinstance(with_statement, ast.With):
        return set()

    iterated = set()
    for node in _descendants(with_statement, skipping=_FUNCTIONS):
        if isinstance(node, ast.For):
            iterable = _without_enumerate(node.iter)
            if isinstance(iterable, ast.Name):
                iterated.add(iterable.id)
    assigned = {
        node.id
        for node in ast.walk(outer_loops[-1])
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    return iterated - assigned


def _without_enumerate(iterable: ast.expr) -> ast.expr:
    """``batches`` for ``enumerate(batches)``, and otherwise the expression itself."""
    if isinstance(iterable, ast.Call) and iterable.args and "enumerate" in _words(iterable.func):
        return iterable.args[0]
    return iterable


def _users_lines(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """The user's functions on a stack, each with its line, outermost first.

    The list ends at the model's call, since the loops and branches of a forward pass are no
    training loop.
    """
    lines = []
    for caller in reversed(list(frames.walk(frame))):
        if caller.f_code.co_name == _MODULE_CALL:
            break
        if frames.is_users(caller):
            lines.append((caller.f_code, caller.f_lineno or 0))
    return lines[-_MAX_FRAMES:]


# The statements around one line


@functools.lru_cache(maxsize=256)
def _statements_around(filename: str, line: int) -> tuple[Statement, ...]:
    """The statements around a line, in its function, at which ranks may part. Outermost first."""
    forks = _forks_around(filename, line)
    statements = []
    for index, fork in enumerate(forks):
        ways: tuple[str, ...] = ()
        if isinstance(fork.node, _LOOPS):
            catches_errors = any(inner.kind == hints.TRY for inner in forks[index:])
            ways = _ways_out(fork.node, catches_errors=catches_errors)
            if ways and _is_in_branch(filename, line, fork.node):
                ways += (hints.BRANCH,)
        site = f"{os.path.basename(filename)}:{fork.node.lineno}"
        statements.append(Statement(fork.kind, site, ways))
    return tuple(statements)


def _is_in_branch(filename: str, line: int, loop: ast.AST) -> bool:
    """Whether a turn of the loop can pass the line by, because of an ``if``."""
    path = _path_to(filename, line)
    inner_nodes = itertools.dropwhile(lambda node: node is not loop, path[:-1])
    return any(isinstance(node, ast.If) for node in inner_nodes)


def _forks_around(filename: str, line: int) -> list[_Fork]:
    forks: list[_Fork] = []
    for outer, inner in itertools.pairwise(_path_to(filename, line)):
        if isinstance(outer, _FUNCTIONS):
            forks.clear()  # What lies around a definition does not lie around its calls.
        body = getattr(outer, "body", None)
        if not isinstance(outer, ast.stmt) or not isinstance(body, list):
            continue
        if inner not in body:
            continue  # The line is in another clause, such as ``else`` or ``except``.

        kind = _kind_of_fork(outer)
        if kind is not None:
            forks.append(_Fork(kind, outer))
        for earlier in body[: body.index(inner)]:
            if _returns_on_some_ranks(earlier):
                forks.append(_Fork(hints.FOR_ONE_RANK, earlier))
    return forks


def _kind_of_fork(node: ast.stmt) -> str | None:
    """How ranks may part at a statement whose body holds the line. None if they are not seen to."""
    if isinstance(node, _LOOPS):
        return hints.LOOP
    if isinstance(node, ast.If) and not node.orelse and _asks_for_rank(node.test):
        return hints.FOR_ONE_RANK
    if isinstance(node, ast.Try) and any(_goes_on(handler) for handler in node.handlers):
        return hints.TRY
    return None


def _goes_on(handler: ast.ExceptHandler) -> bool:
    return not isinstance(handler.body[-1], ast.Raise | ast.Break)


def _returns_on_some_ranks(node: ast.stmt) -> bool:
    """Whether the statement is like ``if rank != 0: return``."""
    if not isinstance(node, ast.If):
        return False
    return isinstance(node.body[-1], ast.Return) and _asks_for_rank(node.test)


def _asks_for_rank(condition: ast.expr) -> bool:
    words = _words(condition)
    return any(telling <= words for telling in _WORDS_FOR_A_RANK)


def _ways_out(loop: ast.For | ast.While, *, catches_errors: bool) -> tuple[str, ...]:
    """How a rank may come to the end of a loop, or of one turn, before the others."""
    # ``break`` and ``continue`` belong to the innermost loop, but ``return`` leaves them all.
    own_node_types = {type(node) for node in _descendants(loop, skipping=_FUNCTIONS + _LOOPS)}
    all_nodes = list(_descendants(loop, skipping=_FUNCTIONS))
    returns = any(isinstance(node, ast.Return) for node in all_nodes)
    called_words: set[str] = set()
    for node in all_nodes:
        if isinstance(node, ast.Call):
            called_words |= _words(node.func)

    if isinstance(loop, ast.For):
        words = _words(loop.iter)
        follows_data = "range" not in words or "len" in words  # As in ``range(len(loader))``.
        if isinstance(loop.iter, ast.Tuple | ast.List):
            follows_data = False  # Its length is written out, and so the same on every rank.
        has_condition = False
    else:
        follows_data = False
        has_condition = not isinstance(loop.test, ast.Constant)

    ways = []
    if follows_data or "next" in called_words:
        ways.append(hints.DATA)
    if has_condition or returns or ast.Break in own_node_types or "exit" in called_words:
        ways.append(hints.STOP)
    if catches_errors or ast.Continue in own_node_types:
        ways.append(hints.SKIP)
    return tuple(ways)


# Syntax trees


@functools.lru_cache(maxsize=16)
def _parse(filename: str) -> ast.AST:
    """The file's tree, or an empty one. The file may have been edited since it was run."""
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return ast.Pass()


def _path_to(filename: str, line: int) -> list[ast.AST]:
    """The file's tree, and then each statement or ``except`` clause that holds the line."""
    path = []
    node: ast.AST | None = _parse(filename)
    while node is not None:
        path.append(node)
        node = _child_at(node, line)
    return path


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.ExceptHandler):
            continue
        if child.lineno <= line <= (child.end_lineno or 0):
            return child
    return None


def _descendants(node: ast.AST, skipping: tuple[type, ...]) -> Iterator[ast.AST]:
    """All nodes beneath one, but for those of the types in ``skipping`` and what they hold."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, skipping):
            yield child
            yield from _descendants(child, skipping)


def _words(expression: ast.AST) -> set[str]:
    """The words in the names of an expression's variables and attributes, in lower case."""
    words: set[str] = set()
    for node in ast.walk(expression):
        if isinstance(node, ast.Name):
            words.update(node.id.lower().split("_"))
        elif isinstance(node, ast.Attribute):
            words.update(node.attr.lower().split("_"))
    return words
