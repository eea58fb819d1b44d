"""Finds the syntax tree of a live Python function."""

from __future__ import annotations
import __future__

import ast
import bisect
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from hybrid.jit.errors import CompileError, Span


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    node: ast.FunctionDef | ast.Lambda

    @property
    def name(self) -> str:
        return self.node.name if isinstance(self.node, ast.FunctionDef) else "<lambda>"

    def span(self, node: ast.expr | ast.stmt, caller: Span | None = None) -> Span:
        text = self.lines[node.lineno - 1]
        start, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():  # the syntax tree counts bytes
            start, end = (len(text.encode()[:at].decode(errors="ignore")) for at in (start, end))
        end = len(text.rstrip()) if end is None else end
        return Span(self.file, node.lineno, start, end, text, self.name, caller)


def find(function: FunctionType) -> Source:
    code = function.__code__
    file, line = code.co_filename, code.co_firstlineno
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        text = linecache.getline(file, line, function.__globals__).rstrip()
        raise CompileError(
            "generators and async functions are not supported in kernels. Write a plain function with a loop",
            Span(file, line, len(text) - len(text.lstrip()), len(text), text, code.co_name),
        )
    return _find(code, file, _text(file, function), line)


def _text(file: str, function: FunctionType) -> str:
    text = "".join(linecache.getlines(file, function.__globals__))
    if not text and file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return text


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, text: str, line: int) -> Source:
    found = _locate(code, file, text)
    if found is None:  # a reloaded module leaves its old text in linecache
        linecache.checkcache(file)
        found = _locate(code, file, "".join(linecache.getlines(file)))
    if found is None and (not text or file == "<string>"):
        raise CompileError(
            f"the source of {code.co_name!r} cannot be read from {file!r}. Define it in a file or a notebook cell, "
            "not through exec, eval or standard input"
        )
    if found is None:
        raise CompileError(
            f"the text at {file}:{line} is not the function {code.co_name!r} that Python loaded. If the file was "
            "edited, reload its module or restart"
        )
    return found


def _locate(code: CodeType, file: str, text: str) -> Source | None:
    try:
        functions = _parse(text, code.co_flags & __future__.annotations.compiler_flag)
    except (SyntaxError, ValueError):
        return None
    here = code.co_name, code.co_firstlineno
    # pytest rewrites assert statements, so such a function's bytecode cannot vouch for its text.
    rewritten = any("@pytest_ar" in inner.co_names for inner in _nested(code))
    # An edit higher up in the file only moves a function.
    moved = [place for place in functions if place[0] == code.co_name != "<lambda>" and not rewritten]
    loaded = _fingerprint(code)
    for place in (here, *moved):
        # Lambdas that share a line and compile alike mean the same, so the first will do.
        for node, compiled in functions.get(place, ()):
            if rewritten or _fingerprint(compiled) == loaded:
                return Source(file, tuple(text.split("\n")), node)
    return None


_Place = tuple[str, int]


@functools.lru_cache(maxsize=64)
def _parse(text: str, flags: int) -> dict[_Place, list[tuple[ast.FunctionDef | ast.Lambda, CodeType]]]:
    """The functions of a file, each with its bytecode, by name and first line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # Python gave them when it loaded the file
        tree = ast.parse(text)
        lambdas = [(node, node.lineno, node.end_lineno) for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
        nodes: dict[_Place, ast.FunctionDef | ast.Lambda] = {}
        # Bytecode's columns are unreliable, so each lambda gets a line number of its own while it compiles.
        for number, (node, _, _) in enumerate(lambdas, len(text)):
            node.lineno, node.end_lineno, nodes["<lambda>", number] = number, number + 1, node
        module = compile(tree, "<kernel>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    nodes |= {(each.name, _first_line(each)): each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    for node, first, last in lambdas:
        node.lineno, node.end_lineno = first, last
    functions = defaultdict(list)
    for code in _nested(module):
        if found := nodes.get((code.co_name, code.co_firstlineno)):
            functions[code.co_name, _first_line(found)].append((found, code))
    return functions


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return node.decorator_list[0].lineno if isinstance(node, ast.FunctionDef) and node.decorator_list else node.lineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


_INCIDENTAL = frozenset(("PUSH_NULL", "EXTENDED_ARG", "NOP"))
"""Calls compile differently in a file that imports their module and in a notebook's cell, which may not."""


def _fingerprint(code: CodeType) -> list[object]:
    """What an edit to the function would change, but not the way in which its file was compiled."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        if isinstance(step.argval, CodeType):
            return _fingerprint(step.argval)
        return step.argval if type(step.argval) in (int, frozenset) else repr(step.argval)

    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [counts, code.co_varnames, *((step.opname.replace("_METHOD", "_ATTR"), argument(step)) for step in steps)]
