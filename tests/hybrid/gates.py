"""A task that holds up its device until the test lets it through, so that no test depends on how long work takes."""

import ctypes
import dataclasses
import functools
import gc
import threading

import hybrid as hy
from hybrid.provider import Context, Prepared, compile_cuda, operation
from tests.hybrid.toys import Mover, move

PATIENCE = 20  # seconds, after which a gate opens by itself, so that a failing test ends
# Not clock64(), which torch.cuda._sleep reads. It starts again from zero when any process on the card makes an illegal
# access, as some tests do, and a wait on it then lasts for minutes.
NOW = """
__device__ long long now() {
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
"""
SPIN = """
extern "C" __global__ void spin(const volatile int* open, long long most, float* out, const float* source, int count) {
    for (long long start = now(); !(open && *open) && now() - start < most;) {}
    for (int k = 0; k < count; ++k) out[k] = source[k];
}
"""


class Gate:
    """It starts open. `with gate:` closes it for a while."""

    def __init__(self, device):
        self.event, self.word = threading.Event(), ctypes.c_int()
        if device.kind == "cuda":
            from cuda.bindings import driver

            with device.current():
                self.word = ctypes.c_int.from_address(int(driver.cuMemHostAlloc(4, 0)[1]))
        self.open()

    def open(self):
        self.word.value = 1
        self.event.set()

    def __enter__(self):
        gc.collect()  # freeing an earlier test's device memory would wait for the gate
        self.word.value = 0
        self.event.clear()
        return self

    def __exit__(self, *exception):
        self.open()


@operation
def through(gate, source, out):
    """Copy dense float32 elements, once the gate is open."""
    return dataclasses.replace(move(source, out), provider="toy/gate", options={"gate": gate, "count": None})


class Gatekeeper(Mover):
    id = "toy/gate"

    def expand(self, operation):
        return [operation]

    def reference(self, operation, arrays):
        operation.options["gate"].event.wait(PATIENCE)
        super().reference(operation, arrays)

    def open(self, session):
        return GateContext(session)


@functools.cache
def _spin(arch):
    from cuda.bindings import driver

    _, module = driver.cuModuleLoadData(compile_cuda("spin", NOW + SPIN, arch))
    function = driver.cuModuleGetFunction(module, b"spin")[1]
    kinds = ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int

    def launch(stream, word, seconds, out=0, source=0, count=0):
        arguments = (word, int(seconds * 1e9), out, source, count), kinds
        (status,) = driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)
        assert not status, status

    return launch


def sleep(torch, seconds):
    """Holds up PyTorch's current stream."""
    gpu = hy.devices()[0]
    with gpu.current():
        _spin("sm_{}{}".format(*gpu.compute_capability))(torch.cuda.current_stream().cuda_stream, 0, seconds)


class GateContext(Context):
    def __init__(self, session):
        self.stream, self.spin = session.stream, _spin("sm_{}{}".format(*session.device.compute_capability))

    def prepare(self, operation, addresses):
        return Passage(self, operation, addresses)


class Passage(Prepared):
    def __init__(self, context, operation, addresses):
        self.context, self.operation = context, operation
        self.rebind(addresses)

    def rebind(self, addresses):
        word = ctypes.addressof(self.operation.options["gate"].word)
        self.values = word, PATIENCE, addresses["out"], addresses["source"], self.operation["out"].size
        return True

    def enqueue(self, workspace, state):
        self.context.spin(self.context.stream, *self.values)


def gated(gate, name="g"):
    """A graph that starts by waiting at the gate."""
    return hy.TaskGraph(name).library_task("gate", through, gate, hy.zeros(1, "f4"), hy.temp(1, "f4"))
