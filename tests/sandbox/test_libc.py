import os

import pytest

from kettle.sandbox.libc import sealed_memory


@pytest.mark.parametrize("nbytes", [0, 8192])
def test_shared_memory_keeps_its_size(nbytes):
    with os.fdopen(sealed_memory(4096), "r+b") as memory:
        with pytest.raises(PermissionError):
            memory.truncate(nbytes)

        assert memory.write(b"text") == 4 and os.fstat(memory.fileno()).st_size == 4096
        assert not os.get_inheritable(memory.fileno())
