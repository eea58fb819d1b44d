"""`print` in a kernel gives Python's own text."""

import collections

import numpy as np

import hybrid as hy
from tests.jit.cases import DTYPES
from tests.support import run

Point = collections.namedtuple("Point", "x y")


def same_text(capsys, kernel, *args, order=list):
    kernel(*args)
    expected = capsys.readouterr().out
    run(kernel, *args)
    assert order(capsys.readouterr().out.splitlines(keepends=True)) == order(expected.splitlines(keepends=True))


def test_every_dtype(capsys):
    def kernel(arrays):
        for x in arrays:
            print(x[0], x[1].item(), (x[0],), f"{x[1]} {x[1]!s} {x[1]!r}", x.dtype)

    same_text(capsys, kernel, [np.array([100, 0.1]).astype(dtype) for dtype in DTYPES])


def test_formats_and_keywords(capsys):
    def kernel(x, n, label):
        print()
        print('100% "é" %d \\', None, 2**70, 0.1, label, x.shape)
        print(f"{x[0]:.3f}|{n[0]:>{len(label)}}|{int(n[1]):#x}|{x[1]=}|{label!r:>9}|{n[0] > 0}|{x[2]:e}")
        print(*x, sep=", ", end=";\n", flush=True)
        print(n[0], (n[1], ("a", 1.5), ()), Point(n[0], 2), sep=None)
        for k in range(n[0]):
            if k != 1:
                print(k, k / 2, k > 0, end=" ")

    same_text(capsys, kernel, np.array([0.1, -np.inf, np.nan], np.float32), np.array([3, -255]), "label")


def test_parallel_iterations_print_whole_lines(capsys):
    def kernel(x):
        print("before")
        for i in hy.parallel(len(x)):
            print("row", i)
            for j in hy.parallel(x.shape[1]):
                print(i, j, x[i, j])

    same_text(capsys, kernel, np.arange(200.0).reshape(5, 40), order=sorted)


def test_each_execution_prints_and_building_does_not(capsys):
    def kernel(x):
        x[0] += 1
        print(x[0])

    with hy.ExecutionPlan(hy.TaskGraph("g").task("count", kernel, np.zeros(1, int))) as plan:
        assert capsys.readouterr().out == ""
        plan.execute()
        plan.execute()
    assert capsys.readouterr().out == "1\n2\n"


def test_a_flood_is_cut_short_and_says_so(capsys):
    def kernel(n):
        for i in hy.parallel(n):
            print(i, -i)

    run(kernel, 100_000)
    *lines, last = capsys.readouterr().out.splitlines()
    assert "dropped" in last and len(set(lines)) == len(lines) > 20_000
    assert all(sum(map(int, line.split())) == 0 for line in lines)
