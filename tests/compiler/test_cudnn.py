"""cuDNN comes from the package beside torch."""

from kettle.compiler.cudnn import with_cudnn
from kettle.compiler.request import BuildRequest


def test_only_code_that_includes_cudnn_gets_the_packages_copy(tmp_path):
    def given(source, **env):
        request = BuildRequest(name="a", cpp_sources=(source,), extra_ldflags=("-lcudnn -lm",))
        request = with_cudnn(request, tmp_path / "torch", env)
        return *request.extra_include_paths, *request.extra_ldflags

    source, cudnn = "#include <cudnn.h>", tmp_path / "nvidia/cudnn"
    assert given(source) == ("-lcudnn -lm",)
    (cudnn / "lib").mkdir(parents=True)
    (cudnn / "lib/libcudnn.so.9").touch()
    assert given(source) == (f"{cudnn}/include", "-l:libcudnn.so.9 -lm", f"-L{cudnn}/lib")
    assert given("") == given(source, CUDNN_HOME="/opt") == ("-lcudnn -lm",)
