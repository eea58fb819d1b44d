"""The emulator notices faults, so that a test which passes on it means something."""

import numpy as np
import pytest

import hybrid as hy
from tests import emulator
from tests.support import run

pytestmark = pytest.mark.skipif(not emulator.available(), reason="the CUDA emulator needs g++ 11 or later")


def centre(x, bins):
    for i in hy.parallel(x.shape[0]):
        total = 0
        for j in hy.parallel(x.shape[1]):
            total += x[i, j]
        for j in hy.parallel(x.shape[1]):
            x[i, j] -= total
        bins[total % 2] += 1


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("{ __syncthreads(); }", "{}", "a race"),
        ("{ __syncthreads(); }", "{ if (threadIdx.x) __syncthreads(); }", "a deadlock|a divergent barrier"),
        ("__shfl_xor_sync(mask,", "__shfl_xor_sync(mask >> 1,", "a lane outside its mask"),
        ("<const Word*>(address)", "<const Word*>(address + 1)", "a misaligned access"),
        ("atomicAdd(", "[](int* address, int value) { *address += value; }(", "a race"),
    ],
)
def test_a_damaged_kernel_fails(right, wrong, fault):
    class Damaging(emulator.Emulator):
        def compile(self, source, options):
            assert right in source
            return super().compile(source.replace(right, wrong), options)

    with pytest.raises(hy.DeviceError, match=fault):
        run(centre, np.ones((3, 4096), np.int32), np.zeros(2, np.int32), device=Damaging())
