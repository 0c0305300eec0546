"""Whether a ``with`` statement is being left by ``return``, ``break`` or ``continue``.

``__exit__`` is not told of such a *jump*. But the compiler gives each way out of the statement its
own call of ``__exit__``. So the code after the present call is compared with the code that would
follow if the statement swallowed an exception. If the two differ, this way out is a jump.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType

from collsafe._runtime.cpython import frames, statements

__protected__ = True

_HANDLER = "WITH_EXCEPT_START"
_WITHOUT_EFFECT = frozenset({"POP_TOP", "POP_EXCEPT", "NOP", "NOT_TAKEN", "EXTENDED_ARG"})
"""Instructions to ignore. They tidy the stack, on which the two ways leave different things."""
_PLAIN_JUMPS = frozenset(
    {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})


def find_jump(frame: FrameType | None) -> FrameType | None:
    """The frame that is jumping out of the statement whose ``__exit__`` called this code, or None.

    Another context manager, such as an ``ExitStack``, may stand between that frame and this code.
    """
    is_beneath_exit = False
    for caller in frames.walk(frame):
        name = caller.f_code.co_name
        if is_beneath_exit and _is_jumping(caller):
            return caller
        if name in ("__exit__", "__aexit__"):
            is_beneath_exit = True
        elif is_beneath_exit and not _is_run_by_contextlib(caller):
            return None
    return None


def _is_jumping(frame: FrameType) -> bool:
    # Most often the frame is handling an exception, which shows without reading all of its code.
    if not statements.opcode_at(frame).startswith("CALL"):
        return False
    return _jumps_at(frame.f_code, frame.f_lasti, frame.f_lineno)


def _is_run_by_contextlib(frame: FrameType) -> bool:
    return frame.f_back is not None and frames.module_of(frame.f_back) == "contextlib"


@functools.lru_cache(maxsize=64)
def _jumps_at(code: CodeType, offset: int, line: int | None) -> bool:
    """Whether the ``__exit__`` call at ``offset`` belongs to a jump. False for any other code."""
    program = _Program(code)
    present = max(index for index, at in enumerate(program.offsets) if at <= offset)
    # One line may have several context managers, and then any of them may be the one that exits.
    ways = [program.after_swallowing(handler) for handler in program.handlers_on(line)]
    return bool(ways) and not any(program.runs_alike(present + 1, way) for way in ways)


class _Program:
    """A function's instructions. A *place* is an index into them."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self.instructions = list(dis.get_instructions(code))
        self.offsets = [instruction.offset for instruction in self.instructions]

    def handlers_on(self, line: int | None) -> list[int]:
        """The places at which the ``with`` statements of that line handle an exception."""
        spans = [range(start, end) for start, end, at in self._code.co_lines() if at == line]
        return [
            place
            for place, instruction in enumerate(self.instructions)
            if instruction.opname == _HANDLER and any(instruction.offset in span for span in spans)
        ]

    def after_swallowing(self, handler: int) -> int:
        place = handler
        while not self.instructions[place].opname.endswith("_IF_TRUE"):
            place += 1
        return self._target_of(place)

    def _target_of(self, place: int) -> int:
        return self.offsets.index(self.instructions[place].argval)

    def _next_with_effect(self, place: int) -> int:
        # Bound the walk, since it would go round an empty loop for ever.
        for _ in self.instructions:
            opname = self.instructions[place].opname
            if opname in _PLAIN_JUMPS:
                place = self._target_of(place)
            elif opname in _WITHOUT_EFFECT:
                place += 1
            else:
                break
        return place

    def runs_alike(self, first: int, second: int) -> bool:
        """Whether the same code runs from both places. The compiler may have copied some of it."""
        pending = [(first, second)]
        seen = set()
        while pending:
            first, second = map(self._next_with_effect, pending.pop())
            if first == second or (first, second) in seen:
                continue
            seen.add((first, second))
            one, other = self.instructions[first], self.instructions[second]
            if _name_of(one) != _name_of(other):
                return False
            if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
                pending.append((self._target_of(first), self._target_of(second)))
            elif one.argrepr != other.argrepr or one.arg != other.arg:
                return False
            if one.opname not in _ENDS:
                pending.append((first + 1, second + 1))
        return True


def _name_of(instruction: dis.Instruction) -> str:
    """The instruction's name, without the suffixes that depend on where it stands."""
    name = instruction.opname
    for variant in ("_FORWARD", "_BACKWARD", "_CHECK", "_BORROW"):
        name = name.replace(variant, "")
    return name
