"""The workloads by name. A module has `measure(scale)`, which yields results, or `cases(scale)`, for `Trial`s."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from benchmarks import workloads

TARGETS = ["chain", "fft_filter", "cg", "mlp", "minilm", "resnet18"]
"""Pipelines that are written as a user would, and left to the optimiser."""
TARGET_CASES, MEAN_TARGET = 11, 1.3
LADDERS = {
    "ladder_gemm": "GEMM",
    "ladder_gemv": "GEMV",
    "ladder_mlp": "Fused MLP",
    "ladder_fft": "FFT",
    "ladder_attention": "Attention",
    "ladder_conv": "Convolution",
    "ladder_spmv": "SpMV",
    "ladder_einsum": "Einsum",
}
OTHERS = [module.name for module in pkgutil.iter_modules(workloads.__path__) if module.name not in TARGETS]
GROUPS = {"targets": TARGETS, "ladders": list(LADDERS), "others": OTHERS}
NAMES = [*TARGETS, *LADDERS, *OTHERS]


def load(name: str) -> ModuleType:
    module = name.replace("ladder_", "ladders.") if name in LADDERS else f"workloads.{name}"
    return importlib.import_module(f"benchmarks.{module}")
