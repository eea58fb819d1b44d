"""GPU pipelines from plain Python functions and CUDA-X libraries, replayed as one CUDA Graph."""

from hybrid import provider, random
from hybrid.array import Array, asarray, empty, zeros
from hybrid.devices.base import Device
from hybrid.devices.select import devices
from hybrid.errors import CompileError, DeviceError, GraphError, HybridError, ProviderError
from hybrid.graph import GraphSnapshot, TaskGraph
from hybrid.grid import Grid
from hybrid.inspection import CompiledKernel, compile
from hybrid.jit.language import local, parallel
from hybrid.launches import Launch
from hybrid.param import Param
from hybrid.pipelines import Pipeline, pipeline
from hybrid.plan import ExecutionPlan
from hybrid.raw import CudaKernel
from hybrid.simulation import KernelContext, simulate
from hybrid.task import Mode
from hybrid.tools.timings import Profile, Timing
from hybrid.tools.verification import Verification
from hybrid.view import Temp, temp

__version__ = "0.1.0"

FIRST_EXECUTION = Mode.FIRST_EXECUTION
EVERY_EXECUTION = Mode.EVERY_EXECUTION
ON_DEMAND = Mode.ON_DEMAND

__all__ = [
    "EVERY_EXECUTION",
    "FIRST_EXECUTION",
    "ON_DEMAND",
    "Array",
    "CompileError",
    "CompiledKernel",
    "CudaKernel",
    "Device",
    "DeviceError",
    "ExecutionPlan",
    "GraphError",
    "GraphSnapshot",
    "Grid",
    "HybridError",
    "KernelContext",
    "Launch",
    "Mode",
    "Param",
    "Pipeline",
    "Profile",
    "ProviderError",
    "TaskGraph",
    "Temp",
    "Timing",
    "Verification",
    "asarray",
    "compile",
    "devices",
    "empty",
    "local",
    "parallel",
    "pipeline",
    "provider",
    "random",
    "simulate",
    "temp",
    "zeros",
]
