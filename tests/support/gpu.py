"""A pytest plugin: GPU tests skip without one, and `--gpu-check` runs those of gpu_check.txt."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

_LINES = (Path(__file__).parents[1] / "gpu_check.txt").read_text().splitlines()
_CHOSEN = [line for line in _LINES if line and not line.startswith("#")]


@functools.cache
def gpu_name():
    """Empty without a GPU. Asked of another process, so that this one starts no CUDA."""
    if not any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg")):
        return ""
    ask = "import torch; print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}')"
    done = subprocess.run([sys.executable, "-c", ask], timeout=300, capture_output=True, text=True)
    return done.stdout.strip()


def pytest_addoption(parser):
    parser.addoption("--gpu-check", action="store_true", help="the GPU tests that matter most")


def pytest_configure(config):
    if config.option.gpu_check and not (hasattr(config, "workerinput") or gpu_name()):
        raise pytest.UsageError("gpu-check needs an NVIDIA GPU and a CUDA build of torch.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, config, items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    is_whole_suite = config.args_source == pytest.Config.ArgsSource.TESTPATHS
    stale = [words for words in _CHOSEN if not any(words in item.nodeid for item in on_gpu)]
    if is_whole_suite and stale and not session.testsfailed:
        raise pytest.UsageError(f"gpu_check.txt names no GPU test with: {', '.join(stale)}")
    if config.option.gpu_check:
        items[:] = [item for item in on_gpu if any(words in item.nodeid for words in _CHOSEN)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_name():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


def pytest_terminal_summary(terminalreporter, config):
    if config.option.gpu_check:
        kinds = ("passed", "failed", "error", "skipped")
        counts = ", ".join(f"{len(terminalreporter.stats.get(kind, ()))} {kind}" for kind in kinds)
        terminalreporter.write_sep("=", f"gpu-check on {gpu_name()}: {counts}")
