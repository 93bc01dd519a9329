import pytest

from kettle.executor.opening import lending


@pytest.fixture(scope="module", autouse=True)
def users_environment(cache_dir):
    """Kernels are built in this process, as in a user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(cache_dir.parent / "torch-extensions"))
        yield


@pytest.fixture
def judge(executor):
    with lending(executor):
        yield executor
