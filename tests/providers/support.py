import ml_dtypes
import numpy as np
import pytest

import hybrid as hy
from hybrid.provider import Kernel, Operation, load_library, operation

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 3e-6, "complex64": 3e-6, "int32": 0}
rng = np.random.default_rng(0)


def require_cutensor(device):
    """It comes with neither the CUDA toolkit nor PyTorch."""
    if device.kind == "cuda":
        try:
            load_library("cutensor")
        except hy.ProviderError as error:
            pytest.skip(f"cuTENSOR is needed to run einsum on a GPU: {error}")


def random(shape, dtype=np.float32):
    if np.dtype(dtype).kind == "i":
        return rng.integers(-128, 128, shape).astype(dtype)
    values = np.asarray(rng.standard_normal(shape))
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def poisoned(shape, dtype=np.float32):
    return np.full(shape, 77 if np.dtype(dtype).kind == "i" else np.nan, dtype)


def exact(array):
    return np.asarray(array).astype(np.complex128 if np.asarray(array).dtype.kind == "c" else np.float64)


def assert_close(actual, expected, tolerance=None):
    """Against a float64 answer, within what one rounding to the result's dtype allows."""
    tolerance = TOLERANCE.get(actual.dtype.name, 1e-13) if tolerance is None else tolerance
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(exact(actual), expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def call(op, *args, cuda_graph=True, **keywords):
    """Run one library task. Gives the plan's explanation."""
    with hy.ExecutionPlan(hy.TaskGraph("g").library_task("call", op, *args, **keywords), cuda_graph=cuda_graph) as plan:
        plan.execute()
        return plan.explain()


def layouts(array):
    """The same values on the device, as users may hold them."""
    *batch, rows, columns = array.shape
    flat = hy.zeros(array.size + 1, array.dtype)
    views = {
        "dense": hy.zeros(array.shape, array.dtype),
        "transposed": hy.zeros((*batch, columns, rows), array.dtype).transpose(*range(len(batch)), -1, -2),
        "padded": hy.zeros((*batch, rows + 1, columns + 3), array.dtype)[..., 1:, 1 : columns + 1],
        "misaligned": flat[1:].reshape(array.shape),
        "stepped": hy.zeros((*batch, rows * 2, columns * 2), array.dtype)[..., ::2, ::2],
        "reversed": hy.zeros(array.shape, array.dtype)[..., ::-1, :],
    }
    for view in views.values():
        view.copy_from(array)
    return views


def _each(*calls):
    for function, args in calls:
        function(*args)


def run_steps(steps, device=None):
    """Run what a provider gave, as ordinary tasks. The kernels come first, all in one, as compiling takes the time."""
    kernels = [(step.function, step.args) for step in steps if isinstance(step, Kernel) and not step.grid]
    graph = hy.TaskGraph("steps").task("kernels", _each, *kernels)
    for k, step in enumerate(steps):
        if isinstance(step, Operation):
            graph.library_task(f"call {k}", operation(lambda step=step: step))
        elif step.grid:
            graph.task(f"kernel {k}", step.function, *step.args, grid=step.grid)
    with hy.ExecutionPlan(graph, device=device) as plan:
        plan.execute()
