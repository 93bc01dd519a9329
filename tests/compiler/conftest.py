import pytest

from kettle.compiler.builder import Builder


@pytest.fixture
def cpu_builder(cache_dir, runner, tmp_path):
    return Builder(cache_dir, tmp_path / "scratch é", runner, None)
