"""Which way each file of an extension is compiled. No compiler runs."""

import pytest
from support.building import cuda_request

from kettle.compiler.fast.plans import OTHER_PYBIND11, first_plans, mixes_pybind11
from kettle.compiler.flags import sort_flags
from kettle.compiler.request import stock_sources

FILE = """#include <torch/extension.h>
namespace { template <class T> __global__ void kernel(T* y) { *y = 1; } }
void run(torch::Tensor x) { kernel<<<1, 1>>>(x.data_ptr<float>()); }
"""


def plans(*files, cpp=()):
    changes = {"cuda_sources": files, "cpp_sources": cpp, "from_files": True}
    request = cuda_request("").model_copy(update=changes)
    return first_plans(stock_sources(request), sort_flags(request, (9, 0)))


def test_each_file_is_split_and_keeps_its_anonymous_namespace():
    first, second = plans(FILE, FILE.replace("kernel", "other"))
    assert (first.file, second.file) == ("cuda.cu", "cuda2.cu")
    assert "namespace anonymous {" in first.host.text()
    assert "namespace anonymous2 {" in second.host.text()


def test_private_kernels_of_one_name_are_not_given_linkage():
    assert {plan.slow_because for plan in plans(FILE, FILE)} == {"a kernel kernel in several files"}


@pytest.mark.parametrize("line", ["#include <cute/tensor.hpp>", "__managed__ int count;"])
def test_only_the_file_that_cannot_be_split_is_slow(line):
    main, cuda = plans(FILE + line, cpp=("#include <torch/extension.h>",))
    assert main.host.precompiled and not main.slow_because
    assert cuda.slow_because and set(cuda.whole.dropped) == {"torch/extension.h"}
    assert cuda.surer("a doubt").whole.as_written and main.surer("a doubt").host.as_written


def test_cutlass_without_torch_is_not_slow():
    (plan,) = plans("#include <cutlass/cutlass.h>\n__global__ void kernel() {}")
    assert plan.whole and not plan.slow_because


def test_the_prebuilt_binding_is_never_linked_with_another_pybind11(tmp_path):
    def suspects(source):
        request = cuda_request(source, extra_include_paths=(str(tmp_path),))
        flags = sort_flags(request, (9, 0))
        found = first_plans(stock_sources(request), flags)
        mixed = mixes_pybind11(found, flags)
        return [plan.file for plan in found if mixed and plan.is_suspect(OTHER_PYBIND11)]

    real = f"{FILE}py::dict options();"
    assert suspects(real) == []
    (tmp_path / "pybind11").mkdir()
    assert (suspects(FILE), suspects(real)) == ([], ["main.cpp"])
