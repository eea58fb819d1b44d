"""Finding a function's text: in files that change, in notebooks, and where there is none."""

import ast
import importlib.util
import linecache
import os
import subprocess
import sys

import numpy as np
import pytest

import hybrid as hy
from tests.jit.cases import cell
from tests.support import run

KERNEL = """\
def kernel(out):
    assert len(out)
    for i in range(2):
        if i is not None:
            out[i] = -i
        out[i] += 1
"""


def load(path, text):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(text, str(path), "exec"), vars(module))
    return module.kernel


def result(kernel):
    out = np.zeros(2)
    run(kernel, out)
    return out.tolist()


@pytest.mark.parametrize(
    "old, new",
    [
        ("+= 1", "+= 2"),
        ("+= 1", "+= 1.0"),
        ("+= 1", "-= 1"),
        ("-i", "~i"),
        ("is not", "is"),
        ("        out[i] +=", "            out[i] +="),
        ("        out[i] +=", "    out[i] +="),
        ("def kernel(out)", "def kernel(out"),
        ("def kernel", "def renamed"),
    ],
)
def test_a_file_edited_since_its_import_is_refused(tmp_path, old, new):
    kernel = load(tmp_path / "edited.py", KERNEL)
    (tmp_path / "edited.py").write_text(KERNEL.replace(old, new))
    with pytest.raises(hy.CompileError, match="reload its module"):
        result(kernel)


def test_an_edit_elsewhere_in_the_file_does_no_harm(tmp_path):
    kernel = load(tmp_path / "edited.py", KERNEL)
    (tmp_path / "edited.py").write_text(f"import os\n\n{KERNEL}\nX = 1\n")
    assert result(kernel) == [1, 0]


def test_a_reloaded_module_gives_its_new_code(tmp_path):
    assert result(load(tmp_path / "edited.py", KERNEL)) == [1, 0]
    assert result(load(tmp_path / "edited.py", KERNEL.replace("+= 1", "+= 10"))) == [10, 9]


def test_any_file_name_and_layout(tmp_path):
    text = 'if True:\n\t@(lambda f: f)\n\tdef kernel(out):\n\t\t"""é\nat the margin"""\n\x0c\n\t\tout[0] = \\\n  3\n'
    assert result(load(tmp_path / 'a "b" \\ ??)\n é.py', text)) == [3, 0]


def test_a_notebook_compiles_a_cell_one_statement_at_a_time():
    text = (
        "import math\nawait nothing()\ndef kernel(out):\n    def f(x: float): return math.sqrt(x)\n    out[0] = f(9)\n"
    )
    linecache.cache["<notebook>"] = len(text), None, text.splitlines(keepends=True), "<notebook>"
    imports, _, definition = ast.parse(text).body
    future, names = ast.parse("from __future__ import annotations").body, {}
    for statement in (imports, definition):
        exec(compile(ast.Module([*future, statement], []), "<notebook>", "exec"), names)
    assert result(names["kernel"]) == [3, 0]


def test_lambdas_on_one_line():
    def kernel(functions, out):
        for k, function in enumerate(functions):
            out[k] = function(out[k])

    names = cell(
        "fs = lambda x: 1, lambda x: 2, lambda x: x + 3, (lambda k: lambda x: x + k)(4), lambda x, f=lambda: 5: f()"
    )
    out = np.zeros(5)
    run(kernel, names["fs"], out)
    assert out.tolist() == [1, 2, 3, 4, 5]


def test_a_function_with_no_text_is_refused():
    with pytest.raises(hy.CompileError, match="file or a notebook cell"):
        result(eval("lambda out: None"))


def test_a_program_given_on_the_command_line():
    program = f"import numpy, hybrid\n{KERNEL}\nprint(hybrid.compile(kernel, numpy.zeros(2), target='cpu').source)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-O", "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "out_" in done.stdout, done.stderr
