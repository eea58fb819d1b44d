"""Finds the syntax tree of a live Python function."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from hybrid.jit.errors import CompileError


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    node: ast.FunctionDef | ast.Lambda


def find(function: FunctionType) -> Source:
    code = function.__code__
    return _find(code, code.co_filename, _text(code.co_filename, function), code.co_firstlineno)


def _text(file: str, function: FunctionType) -> str:
    text = "".join(linecache.getlines(file, function.__globals__))
    if not text and file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return text


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, file: str, text: str, line: int) -> Source:
    if not text:
        raise CompileError(
            f"the source of {code.co_name!r} cannot be read from {file!r}. Define it in a file or a notebook cell, "
            "not through exec, eval or standard input"
        )
    found = _locate(code, file, text)
    if found is None:  # a reloaded module leaves its old text in linecache
        linecache.checkcache(file)
        found = _locate(code, file, "".join(linecache.getlines(file)))
    if found is None:
        raise CompileError(
            f"the text at {file}:{line} is not the function {code.co_name!r} that Python loaded. If the file was "
            "edited, reload its module or restart. Generators and async functions cannot be kernels"
        )
    return found


def _locate(code: CodeType, file: str, text: str) -> Source | None:
    try:
        functions, compiled = _parse(text)
    except SyntaxError:
        return None
    place = code.co_name, code.co_firstlineno
    nodes = [node for node in functions.get(place, ()) if _encloses(node, code)]
    if not nodes:
        return None
    # pytest rewrites assert statements, so such a function's bytecode cannot vouch for its text.
    rewritten = any(isinstance(node, ast.Assert) for node in ast.walk(nodes[-1]))
    if not rewritten and _fingerprint(code) not in map(_fingerprint, compiled.get(place, ())):
        return None
    return Source(file, tuple(text.split("\n")), nodes[-1])


_Place = tuple[str, int]


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> tuple[dict[_Place, list[ast.FunctionDef | ast.Lambda]], dict[_Place, list[CodeType]]]:
    """The functions of a file as syntax and as bytecode, outermost first, by name and first line."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # Python gave them when it loaded the file
        tree = ast.parse(text)
        module = compile(tree, "<kernel>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    functions: dict[_Place, list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            functions.setdefault((node.name, first), []).append(node)
    compiled: dict[_Place, list[CodeType]] = {}
    for code in _nested(module):
        compiled.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return functions, compiled


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _encloses(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Several lambdas can share a line, so their columns decide."""
    if isinstance(node, ast.FunctionDef):
        return True
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (last, last_column) <= end
        for line, last, column, last_column in code.co_positions()
        if line and last and column and last_column and (line, column) != (node.lineno, node.col_offset)
    )


def _fingerprint(code: CodeType) -> list[str]:
    """What an edit to the function would change, but not the way in which its file was compiled."""
    return [
        step.argrepr if step.opname.endswith("_OP") else repr(step.argval)
        for inner in _nested(code)
        for step in dis.get_instructions(inner)
        if step.opname.startswith(("LOAD_", "STORE_", "BINARY_OP", "COMPARE_OP"))
        and not isinstance(step.argval, CodeType)
    ]
