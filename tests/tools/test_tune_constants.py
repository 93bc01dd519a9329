"""Finding a solution's constants, and choosing the combinations to try."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kettle.common.syntax import parse, try_parse
from kettle.tools.arguments import BadArguments, validate_arguments
from kettle.tools.tune.constants import Constants
from kettle.tools.tune.grid import MAX_VARIANTS, Choice, combinations

SOURCE = '''\
import triton.language as tl
NOTE = "größe"; BLOCK = 128  # BLOCK = 1
ROWS, WARPS = 2, 4
TILE: tl.constexpr = tl.constexpr(4 * 8)
MODE = 'ieee'
FAST = True
CUDA = r"""
// #define THREADS 1
#define THREADS 256  // é
#define CHECK(x) x
#define LONG 1 + \\
    2
/* constexpr int kOld = 3; */
static constexpr int kUnroll = max(2, 4), kStages = 3;
constexpr bool FAST = true;
constexpr int kTable[2] = {1, 2};
constexpr int twice(int x = 1) { return 2 * x; }
void f() { if constexpr (FAST) y = 1; constexpr int kUnroll = max(2, 4); }
"""
MORE = f"#define BLOCK {BLOCK}\\n#define VEC 8\\n" "constexpr float kEps = 1e-5f;"
extension = load_inline(CUDA)
def run(x):
    LOCAL = 3
'''


def choices(**values):
    return [Choice(name=name, values=each) for name, each in values.items()]


def test_each_kind_of_definition_is_found_and_nothing_else():
    constants = Constants(SOURCE)

    assert {name: constants.values_of(name) for name in constants.places} == {
        "NOTE": ["größe"],
        "BLOCK": ["128"],
        "ROWS": ["2"],
        "WARPS": ["4"],
        "TILE": ["4 * 8"],
        "MODE": ["ieee"],
        "FAST": ["true"],
        "THREADS": ["256"],
        "kUnroll": ["max(2, 4)"],
        "kStages": ["3"],
        "VEC": ["8"],
        "kEps": ["1e-5f"],
    }


def test_only_the_values_change_each_in_its_own_language():
    values = {"BLOCK": "64", "TILE": "16", "MODE": "tf32", "FAST": "false", "THREADS": "512"}
    expected = SOURCE
    for old, new in [
        ("BLOCK = 128", "BLOCK = 64"),
        ("(4 * 8)", "(16)"),
        ("'ieee'", '"tf32"'),
        ("= True", "= False"),
        ("= true", "= false"),
        ("THREADS 256", "THREADS 512"),
        ("max(2, 4)", "1"),
        ("VEC 8", "VEC 16"),
    ]:
        expected = expected.replace(old, new)

    assert Constants(SOURCE).rewritten(values | {"kUnroll": "1", "VEC": "16"}) == expected


PIECES = ["A = 1", "é = 2", "B, C = 3, 4", "\n", "; ", "S = '''", "'''", "f'", "'", "\\n", "{A}"]
PIECES += ["#define D 5", "constexpr int E = 6", ", F = 7", ";", "//", "/*", "*/", "\f", "\u2028"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.integers(0, 999))
def test_what_was_written_is_read_back(text, number):
    for source in (text, f'S = """{text}\n"""'):
        if try_parse(source):
            constants = Constants(source)
            changed = constants.rewritten(dict.fromkeys(constants.places, str(number)))
            again = Constants(changed)
            assert all(again.values_of(name) == [str(number)] for name in constants.places)


@pytest.mark.parametrize("piece", ["constexpr ", "constexpr int a=(", "#define ", "/*", "a" * 99])
def test_a_long_hostile_string_is_read_in_linear_time(piece):
    source = f'S = """constexpr {piece * (2**20 // len(piece))};"""'
    parse(source)
    start = time.process_time()
    Constants(source)
    assert time.process_time() - start < 3


def test_a_large_grid_is_sampled_the_same_way_each_time():
    constants, wide = Constants(SOURCE), [str(each) for each in range(32)]
    small = choices(BLOCK=["1", "2", "1"], ROWS=["3", "4"])
    large = choices(BLOCK=wide, ROWS=wide, WARPS=wide, TILE=wide, VEC=wide)
    sample, total = combinations(constants, large)

    whole = [{"BLOCK": block, "ROWS": rows} for block in "12" for rows in "34"]
    assert combinations(constants, small) == (whole, 4)
    assert total == 32**5 and len({str(each) for each in sample}) == MAX_VARIANTS
    assert combinations(constants, large)[0] == sample


def test_an_unknown_or_ambiguous_name_says_what_there_is():
    with pytest.raises(BadArguments, match=r"no constant 'BLOK'.*BLOCK = 128.*kStages = 3"):
        combinations(Constants(SOURCE), choices(BLOK=["1"]))
    with pytest.raises(BadArguments, match="N has different values at lines 1, 3"):
        combinations(Constants('N = 1\nS = """\nconstexpr int N = 2;"""'), choices(N=["1"]))


@pytest.mark.parametrize("value", ["", "1\nimport os", '1"; x = "', "1;", [1], "9" * 41])
def test_a_value_cannot_reach_past_its_place(value):
    with pytest.raises(BadArguments, match="values"):
        validate_arguments(Choice, {"name": "N", "values": [value]})


@pytest.mark.parametrize(
    "source",
    [
        "#define A {a}\nconstexpr int B = {b};\nPYBIND11_MODULE(name, m) {{}}\n",
        "# ==> k.cu <==\n#define A {a} // é\n# ==> solution.py <==\nimport k\nB = {b}\n",
    ],
)
def test_an_extension_and_several_files_have_constants_too(source):
    rewritten = Constants(source.format(a=1, b=2)).rewritten({"A": "30", "B": "40"})
    assert rewritten == source.format(a=30, b=40)
