"""NVTX ranges, as a profiler sees them."""

import subprocess

import pytest

from hybrid.devices import cxx
from tests.hybrid.toys import python

# NVTX loads this as it would load a profiler. The numbers are slots of its table of domain calls.
PROFILER = r"""
#include <stdio.h>
#include <string.h>

struct Attributes { char unused[32]; int message_type; const char* message; };
struct Callbacks { size_t size; int (*table)(int module, void**** slots, unsigned* count); };

static int push(void*, const Attributes* range) { return dprintf(1, "push %s\n", range->message); }
static int pop(void*) { return dprintf(1, "pop\n"); }
static void* keep(void*, const char* text) { return strdup(text); }
static void* domain(const char*) { static int handle; return &handle; }

extern "C" int InitializeInjectionNvtx2(const Callbacks* (*exports)(unsigned)) {
    void*** slots;
    unsigned count;
    if (!exports(1)->table(5, &slots, &count)) return 0;
    *slots[4] = (void*)push;
    *slots[5] = (void*)pop;
    *slots[10] = (void*)keep;
    *slots[12] = (void*)domain;
    return 1;
}
"""
PROGRAM = """
    import contextlib

    out = blank()
    graph = hy.TaskGraph("replayed").task("twice", double, numbers(), out).library_task("copy", move, out, blank())
    execute(graph)

    graph = hy.TaskGraph("direct").task("twice", double, numbers(), out).library_task("copy", move, out, blank())
    with hy.ExecutionPlan(graph, hy.TaskGraph("other"), cuda_graph=False) as plan:
        plan.execute()
        plan["other"].execute()
        plan.transfer_to_host(out)
        with contextlib.suppress(hy.GraphError):
            plan.transfer_to_host(blank())

    with contextlib.suppress(hy.CompileError):
        execute(hy.TaskGraph("refused").task("t", double, out))
    with contextlib.suppress(hy.DeviceError):
        execute(hy.TaskGraph("faulty").task("pick", gather, numbers(), np.array([0, 99]), blank(2)), device="cpu")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    Mover.reference = Copies.enqueue = interrupt
    with contextlib.suppress(KeyboardInterrupt):
        execute(moving(numbers(), out, "interrupted"), cuda_graph=False)
"""


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiler")
    source, library = folder / "profiler.cpp", folder / "profiler.so"
    source.write_text(PROFILER)
    subprocess.run([*cxx.find().command, "-shared", "-fPIC", source, "-o", library], check=True)
    return python(PROGRAM, NVTX_INJECTION64_PATH=library, NVTX_DISABLE=None).stdout.splitlines()


def test_ranges_are_named_nested_and_balanced(events, device):
    stack, seen = [], set()
    for event in events:
        if event == "pop":
            stack.pop()
        else:
            stack.append(event.removeprefix("push "))
            seen.add(" > ".join(stack))
    assert not stack
    enqueuing = "plan replayed" if device.kind == "cpu" else "build replayed"
    assert seen >= {
        "build replayed > prepare toy/mover/move",
        "plan replayed",
        f"{enqueuing} > twice",
        f"{enqueuing} > copy > toy/mover/move",
        "plan direct, other > transfer_to_device",
        "plan direct, other > twice",
        "plan direct, other > copy > toy/mover/move",
        "plan direct, other > transfer_to_host",
        "plan other",
        "transfer_to_host",
        "build refused",
        "plan faulty > pick",
        "plan interrupted > move > toy/mover/move",
    }
