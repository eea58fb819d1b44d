"""Loads NVIDIA's libraries, all from one major version of CUDA: that of the installed `cuda-bindings`."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import ProviderError

# The libraries whose file names end in CUDA's major version, each with the folder of its CUDA 12 wheel.
_CUDA_12_FOLDERS = {"nvrtc": "cuda_nvrtc", "cublas": "cublas", "cublasLt": "cublas"}


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    path: str


@functools.cache
def cuda_major() -> int | None:
    try:
        return int(importlib.metadata.version("cuda-bindings").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return None


def install_hint(major: int | None = None) -> str:
    """How to add the extra for this major of CUDA, by default the one in use."""
    major = major or cuda_major()
    which = f"the cu{major} extra" if major else "the cu13 extra (driver 580 or newer) or the cu12 extra"
    extra = f"cu{major or 13}"
    # pip takes the name only from an installed copy, since no index has it.
    if any(True for _ in importlib.metadata.distributions(name="hybrid-cudax")):
        return f"Install {which}: pip install 'hybrid-cudax[{extra}]'"
    return f"Install {which}, hybrid-cudax[{extra}], from the checkout: pip install -e '.[{extra}]'"


def _candidates(name: str, major: int) -> Iterator[Path]:
    file = f"lib{name}.so.{major}"
    for site in sys.path:
        yield Path(site, "nvidia", _CUDA_12_FOLDERS[name] if major == 12 else f"cu{major}", "lib", file)
    for variable in ("CUDA_PATH", "CUDA_HOME"):
        if root := os.environ.get(variable):
            yield Path(root, "lib64", file)


def _preload(name: str, major: int) -> None:
    """Left alone, the search takes the newest major that is installed. It keeps to one that is loaded already."""
    try:
        ctypes.CDLL(f"lib{name}.so.{major}", os.RTLD_NOLOAD)
    except OSError:
        if path := next((path for path in _candidates(name, major) if path.exists()), None):
            ctypes.CDLL(str(path))
            # NVRTC opens this by name later, and a wheel's folder is on no search path.
            for companion in path.parent.glob(f"lib{name}-builtins.so.{major}.*"):
                ctypes.CDLL(str(companion))


@functools.cache
def load_library(name: str) -> Library:
    """Load the library that `cuda.pathfinder` knows by `name`. This needs no GPU."""
    major = cuda_major()
    try:
        from cuda import pathfinder

        if major is None:
            raise ImportError("cuda-bindings is missing")
        if name == "cublas":
            load_library("cublasLt")
        if name in _CUDA_12_FOLDERS:
            _preload(name, major)
        path = os.path.realpath(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except OSError as error:
        raise ProviderError(
            f"the library {name} cannot be loaded ({error}). Remove the package that holds it, then: {install_hint()}"
        ) from error
    except (ImportError, RuntimeError) as error:
        raise ProviderError(f"the library {name} is not installed. {install_hint()}") from error
    found = re.search(r"\.so\.(\d+)", path)
    if name in _CUDA_12_FOLDERS and found and int(found[1]) != major:
        raise ProviderError(
            f"{path} is from CUDA {found[1]}, but cuda-bindings is for CUDA {major}, and one process cannot mix them. "
            f"If PyTorch or CuPy loaded it, use the cu{found[1]} extra. Otherwise: {install_hint()}"
        )
    return Library(name, _version(path), path)


def _version(path: str) -> str:
    """From the wheel that holds the file, or else from its name."""
    file = Path(path)
    site = next((parent.parent for parent in file.parents if parent.name == "nvidia"), None)
    for record in site.glob("nvidia*.dist-info/RECORD") if site else ():
        if f"/{file.name}," in record.read_text():
            return record.parent.name.removesuffix(".dist-info").rpartition("-")[2]
    return file.name.partition(".so.")[2] or "unknown"
