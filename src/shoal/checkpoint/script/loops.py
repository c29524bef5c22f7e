"""The `for` and `while` loops that a call is inside, read from the source of its callers."""

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple, final

_Node = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Loop(NamedTuple):
    frame: FrameType
    node: _Node
    name: str  # The same in another run, even after an edit elsewhere in the script.
    rest: tuple[ast.stmt, ...]  # What follows in this turn, after the call or the next loop in.

    def begins_turn(self, line: int) -> bool:
        return self.node.lineno <= line < self.node.body[0].lineno

    def holds(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or 0)

    def way_to(self, frame: FrameType) -> list[int]:
        """The lines of the calls from the loop down to `frame`. Those of one turn sort in order."""
        inside = itertools.takewhile(lambda each: each is not self.frame, callers(frame))
        return [each.f_lineno for each in (*inside, self.frame)][::-1]


@final
class JobStart:
    """Where a checkpointer was made. Loops around that run whole jobs, so they do not count."""

    def __init__(self, frame: FrameType) -> None:
        self._callers = {id(each): (each.f_code, each.f_lineno) for each in callers(frame)}

    def loops_around(self, frame: FrameType, is_entering: bool = False) -> list[Loop]:
        """The innermost first. Code with no source shows none.

        If the frame `is_entering` a loop, being at its first line, that one counts too.
        """
        loops: list[Loop] = []
        rest: tuple[ast.stmt, ...] = ()
        for each in callers(frame):
            code, made_at = self._callers.get(id(each), (None, 0))
            is_last = code is each.f_code
            if is_last and each.f_lineno == made_at:
                break
            is_inside = is_entering and each is frame
            for node, name, after in _nesting(each.f_code, each.f_lineno, is_inside):
                rest += after
                if node is not None:
                    loop, rest = Loop(each, node, name, rest), ()
                    if is_last and loop.holds(made_at) and not loop.begins_turn(made_at):
                        return loops
                    loops.append(loop)
            if is_last:
                break
        return loops


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _stop_tracing() -> None:
    """A forked child, such as a loader's worker, would never reach the line that ends it."""
    tracer = sys.gettrace()
    if tracer is getattr or str(getattr(tracer, "__module__", "")).startswith(__package__):
        sys.settrace(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_tracing)


@functools.lru_cache(maxsize=1024)
def _nesting(
    code: CodeType, line: int, is_inside: bool
) -> list[tuple[_Node | None, str, tuple[ast.stmt, ...]]]:
    """From that line out to its function: each block's loop, if it is one's body, and its rest."""
    if code.co_name.startswith("<") and code.co_name != "<module>":  # An expression.
        return []
    found: list[tuple[_Node | None, str, tuple[ast.stmt, ...]]] = []
    parent: ast.AST = parse(code.co_filename)
    while inner := _block_with(parent, line):
        block, index = inner
        if isinstance(parent, _SCOPES):
            found.clear()
        rest = tuple(block[index + 1 :])
        if isinstance(parent, ast.Try):
            rest += (*parent.orelse, *parent.finalbody)
        if isinstance(parent, _Node) and block is parent.body:
            found.append((parent, name_of(parent, code), rest))
        else:
            found.append((None, "", rest))
        parent = block[index]
        if is_inside and isinstance(parent, _Node) and line < parent.body[0].lineno:
            line, is_inside = parent.body[0].lineno, False
    return found[::-1]


def name_of(node: _Node, code: CodeType) -> str:
    return f"{code.co_name}: {ast.unparse(node.target if isinstance(node, ast.For) else node.test)}"


def _block_with(parent: ast.AST, line: int) -> tuple[list[ast.stmt], int] | None:
    for holder in (parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())):
        for block in (getattr(holder, name, []) for name in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block):
                if statement.lineno <= line <= statement.end_lineno:
                    return block, index
    return None


@functools.lru_cache(maxsize=64)
def parse(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # It is being edited.
        return ast.Module([], [])
