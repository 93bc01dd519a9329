import pytest
from support.building import cpp_request, cuda_request

from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.flags import header_flags, sort_flags
from kettle.compiler.request import without_name


def cuda_flags(*flags, **changes):
    return sort_flags(cuda_request("x", extra_cuda_cflags=flags, **changes), (9, 0))


def test_flags_are_split_as_the_shell_splits_them():
    flags = sort_flags(cpp_request("", extra_cflags=("", "-O2 -D 'A=b c'")), None)
    assert flags.main == ["-O2", "-DA=b c"]


def test_the_host_half_gets_what_nvcc_would_pass_on():
    flags = cuda_flags(
        "-O3", "--use_fast_math", "-DA=1,B", "-Xcompiler", "-O2,-fopenmp", "-Xptxas", "-v"
    )
    assert flags.host == ["-O1", "-DA=1", "-DB", "-fopenmp"]


@pytest.mark.parametrize(
    ("flags", "arch_list", "codes"),
    [
        ((), None, ["compute_90", "sm_90"]),
        ((), "7.5;8.0 9.0a", ["sm_90a"]),
        ((), "8.0+PTX", ["compute_80", "sm_80"]),
        (("-gencode=arch=compute_80,code=sm_80",), None, ["sm_80"]),
    ],
)
def test_architectures(flags, arch_list, codes):
    device = cuda_flags(*flags, arch_list=arch_list).device
    assert [flag.split("code=")[-1] for flag in device if "code=" in flag] == codes


def test_device_code_gets_line_information_unless_it_is_built_for_debugging():
    assert "-lineinfo" in cuda_flags("-O3").device
    assert "-lineinfo" not in cuda_flags("-O0 -G").device


def test_usual_flags_share_a_precompiled_header():
    usual = [("",), ("-O2",), ("-O3", "-fopenmp", "-Wall", "-DTILE=8"), ("-march=native",)]
    usual += [("-ffast-math", "-DNDEBUG", "-fno-strict-aliasing")]
    needs = {tuple(header_flags(cuda_flags(extra_cflags=flags).main)) for flags in usual}
    assert len(needs) == 1


def test_plain_cpp_gets_a_header_built_with_its_own_code_generation():
    flags = ["-O2", "-ffast-math", "-fopenmp", "-O3", "-DNDEBUG"]
    assert header_flags(flags) == ["-O3", "-ffast-math", "-DNDEBUG"]


@pytest.mark.parametrize("flag", ["-rdc=true", "-DA=$(id)", "-DA='", "-Xcompiler=-include,a.h"])
def test_flags_that_the_split_cannot_honour(flag):
    with pytest.raises(NeedsStockBuild):
        cuda_flags(flag)


def test_the_name_counts_only_where_the_source_can_see_it():
    assert without_name(cpp_request("", "f", name="a")) == without_name(cpp_request("", "f"))
    for source in ("PYBIND11_MODULE(a, m) {}", "TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) {}"):
        assert without_name(cpp_request(source, name="a")).name == "a"
    assert without_name(cpp_request("", "f", name="a-b")).name == "a-b"
