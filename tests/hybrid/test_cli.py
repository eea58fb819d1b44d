"""The `hybrid` command, in this process. test_packaging.py runs it from an installed wheel."""

import tomllib
from pathlib import Path

import pytest

import hybrid as hy
from hybrid import demo, doctor, registry
from hybrid.cli import main
from hybrid.devices.cuda import driver, libraries
from tests.providers.support import require_cutensor

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture(autouse=True)
def register(tmp_path, monkeypatch):
    """Registers the built-in providers, so that a bare checkout passes too. Call it to add others."""

    def write(name, points):
        folder = tmp_path / name / f"{name}-1.0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        lines = "".join(f"{key} = {value}\n" for key, value in points.items())
        (folder / "entry_points.txt").write_text(f"[{registry.GROUP}]\n{lines}")
        monkeypatch.syspath_prepend(folder.parent)
        forget()

    def forget():
        registry.entry_points.cache_clear()
        registry._load.cache_clear()

    write("built_in", PROJECT["entry-points"][registry.GROUP])
    yield write
    forget()


@pytest.fixture
def hybrid(capsys):
    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def line(text, subject):
    (found,) = (each for each in text.splitlines() if each[9:].startswith(f"{subject} "))
    return found


def test_version_and_help(hybrid):
    assert hybrid("--version") == (0, f"hybrid {hy.__version__}\n", "")
    status, out, _ = hybrid()
    assert status == 0 and all(name in out for name in ("demo", "devices", "providers", "doctor"))
    status, _, err = hybrid("dance")
    assert status == 2 and "invalid choice" in err


def test_demo(hybrid, device):
    status, out, err = hybrid("demo")
    assert status == 0, err
    assert out.startswith(f"Device: {device} ") and out.splitlines()[-1].startswith("OK: the result matches NumPy")
    assert any(f"    nvidia/{call}: reads" in out for call in ("cublas/gemm", "cublaslt/matmul", "cutlass/gemm"))
    assert "later executions" in out and "float64" not in out
    assert ("one CUDA Graph" in out) == (device.kind == "cuda")


def test_demo_fails_on_a_wrong_result(hybrid, monkeypatch):
    right = demo.in_numpy
    monkeypatch.setattr(demo, "in_numpy", lambda x, weights: right(x, weights) * 1.001)
    status, out, err = hybrid("demo")
    assert status == 1 and "OK" not in out and "differs from NumPy's" in err


@pytest.mark.parametrize("name", ["abacus", "cuda:999"])
def test_demo_never_falls_back_from_a_named_device(hybrid, name):
    status, out, err = hybrid("demo", "--device", name)
    assert (status, out) == (1, "") and err.startswith(f"hybrid: error: device={name!r}")


def test_devices(hybrid, device):
    status, out, err = hybrid("devices")
    assert status == 0 and [each.split()[0] for each in out.splitlines()] == list(map(str, hy.devices()))
    assert device.name in out and ("No GPU can be used" in err) == (len(hy.devices()) == 1)


@pytest.mark.nvidia
def test_providers_and_doctor_find_the_libraries(hybrid, device):
    status, out, _ = hybrid("providers")
    assert status == 0 and "ready, cublas 1" in out and "ready, cublasLt 1" in out
    status, out, _ = hybrid("doctor")
    for subject, name in {"NVRTC": "nvrtc", "nvidia/cublas": "cublas", "nvidia/cublaslt": "cublasLt"}.items():
        library = libraries.load_library(name)
        assert line(out, subject).startswith("ok") and f"{library.version} at {library.path}" in line(out, subject)
    assert "a test kernel ran" in line(out, str(device))
    require_cutensor(device)
    assert status == 0, out


def test_a_broken_provider_hides_no_other(hybrid, register):
    register("plugin", {"acme/broken": "no_such_module:Provider"})
    status, out, _ = hybrid("providers")
    assert status == 0 and "unusable: it failed to load" in out and "nvidia/cublaslt" in out
    status, out, _ = hybrid("doctor")
    assert status == 1 and line(out, "acme/broken").startswith("PROBLEM") and "plugin (" in line(out, "acme/broken")


@pytest.mark.parametrize(
    "variable, value, subject, fix",
    [
        ("CXX", "no-such-compiler", "C++ compiler", "Install g++"),
        ("HYBRID_DEVICE", "abacus", "HYBRID_DEVICE", "Use 'cuda'"),
        ("HYBRID_CACHE_DIR", __file__, "cache", "Set HYBRID_CACHE_DIR"),
    ],
    ids=["compiler", "device", "cache"],
)
def test_doctor_finds_a_bad_setting(hybrid, monkeypatch, variable, value, subject, fix):
    monkeypatch.setenv("HYBRID_DEVICE", "cpu")
    monkeypatch.setenv(variable, value)
    status, out, _ = hybrid("doctor")
    assert status == 1 and line(out, subject).startswith("PROBLEM") and fix in line(out, subject)


@pytest.mark.parametrize(
    "supported, major, status, fix",
    [
        (None, None, "note", "[cu13]"),
        ((13, 0), None, "PROBLEM", "[cu13]"),
        ((14, 0), None, "PROBLEM", "[cu13]"),
        ((12, 8), None, "PROBLEM", "[cu12]"),
        ((12, 8), 13, "PROBLEM", "[cu12]"),
        ((11, 8), 12, "PROBLEM", "Update the driver"),
    ],
)
def test_doctor_names_the_extra_that_suits_the_driver(monkeypatch, supported, major, status, fix):
    monkeypatch.setattr(driver, "version", lambda: supported)
    monkeypatch.setattr(libraries, "cuda_major", lambda: major)
    finding = next(finding for finding in doctor.examine() if finding.subject == "CUDA packages")
    assert finding.status == status and fix in finding.text


@pytest.mark.nvidia
def test_doctor_notices_hidden_gpus(hybrid, monkeypatch):
    def none():
        raise driver.Unavailable("the NVIDIA driver finds no GPU")

    monkeypatch.setattr(driver, "version", lambda: (13, 0))
    monkeypatch.setattr(doctor.cuda, "devices", none)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, out, _ = hybrid("doctor")
    assert status == 1 and "Check CUDA_VISIBLE_DEVICES, which is ''" in line(out, "GPU")
