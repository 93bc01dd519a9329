import codecs
import contextlib
import re
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from support.episodes import FIXED
from support.sweeps import write_problems

from kettle.common.errors import UsageError
from kettle.sweep.config import ModelEntry, ProblemsEntry, SweepConfig
from kettle.sweep.plan import Cell, Sweep, read_config

ROOT = Path(__file__).parents[2]
CONFIG = """\
samples = 2
tools = [
    "default",
    "one_shot",
]

[settings]
precision = "fp16"

[[problems]]
path = "problems"
ids = [1, "3-5"]
skip_ids = [4]

[[models]]
model = "shipped"

[[models]]
name = "größer"
model = "chat/big"
temperature = 1
prices = { input = 1, output = 2.5 }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config é")
    write_problems(folder / "problems", 5)
    return folder


def load(folder, text):
    (folder / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Sweep(*read_config(folder / "c.toml"))


def test_the_grid_is_the_product_of_its_sides(folder):
    sweep = load(folder, f'backends = ["cpp", "triton"]\n{CONFIG}')
    cells = list(sweep.cells(None))
    assert list(sweep.tasks) == ["level1/1_Sum", "level1/3_Sum", "level1/5_Sum"]
    assert len({cell.id for cell in cells}) == 2 * 3 * 2 * 2 * 2
    assert [cell.sample for cell in cells] == [1] * 24 + [2] * 24
    assert sweep.folder == folder / "runs" / "c"
    plan = sweep.plan(cells[1])
    assert (plan.label, plan.model.spec, plan.model.temperature) == ("größer", "chat/big", 1)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode(),
    ],
    ids=["bom", "crlf"],
)
def test_a_config_means_the_same_however_it_was_saved(folder, saved):
    assert load(folder, saved).config == load(folder, CONFIG).config


def test_a_config_in_utf_16_is_refused_with_the_remedy(folder):
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load(folder, CONFIG.encode("utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("samples", "sample", "line 1: sample: Unknown key. Did you mean samples?"),
        (
            "temperature",
            "temprature",
            "line 21: models[2].temprature: Unknown key. Did you mean te",
        ),
        ("output =", "outptu =", "line 22: models[2].prices.outptu: Unknown key. Did you mean out"),
        ("samples", "max_turns", "line 1: max_turns: Unknown key. It belongs under budget."),
        (
            "temperature",
            "samples",
            "line 21: models[2].samples: Unknown key. It belongs at the top",
        ),
        ("fp16", "pf16", "line 8: settings.precision: Unknown value. Did you mean "),
        (
            '"one_shot"',
            '"oneshot"',
            "line 2: tools[2]: There is no tool or tool set 'oneshot'. Did",
        ),
        ('"one_shot"', '"default"', "line 2: tools: A name is there twice."),
        ("samples = 2", "samples = true", "line 1: samples: This must be a whole number."),
        ("samples = 2", 'samples = "2"', "line 1: samples: This must be a whole number."),
        (
            "samples = 2",
            "samples = 0",
            "line 1: samples: This should be greater than or equal to 1",
        ),
        ("samples = 2", "samples = 99999", "line 1: samples: That makes 1,199,988 episodes"),
        ("samples = 2", "format_version = 2", "line 1: format_version: Unknown value."),
        ("samples = 2", 'backends = "cuda"', "line 1: backends: This must be a list"),
        ("samples = 2", 'device = "gpu"', "line 1: device: Unknown device 'gpu'."),
        ("samples = 2", "samples = ", "is not valid TOML: Invalid value (at line 1,"),
        ("temperature = 1", "temperature = nan", "line 21: models[2].temperature: This should be"),
        ('"3-5"', '"5-3"', "line 12: problems[1].ids[2]: This must be a number, or a range"),
        ('"3-5"', "9", "line 10: problems[1]: The selection from"),
        ("skip_ids = [4]", "levels = [1, 7]", "has nothing of level 7"),
        ("skip_ids = [4]", 'source_gpu = "A100"', "source_gpu needs a kernel to start from"),
        ('path = "problems"', 'path = "colectives"', "Did you mean collectives?"),
        (
            'precision = "fp16"',
            'sizes = ["xl"]',
            "line 8: settings.sizes: level1/1_Sum has no size",
        ),
        (
            "chat/big",
            "caht/big",
            "line 20: models[2].model: This is not a model. Did you mean chat",
        ),
        ('model = "chat/big"', "", "line 18: models[2].model: This key is required."),
        ("größer", "shipped", "line 19: models[2].name: Two models are called shipped."),
        ("prices = {", "[budget]\nmax_cost_usd = 1 #", "line 18: models[2].prices: A cap on cost"),
    ],
)
def test_a_mistake_is_named_with_its_place(folder, old, new, message):
    with pytest.raises(UsageError, match=re.escape(message)) as raised:
        load(folder, CONFIG.replace(old, new))
    assert "at least one" not in str(raised.value)


@pytest.mark.parametrize("key", ["api_key", "key_variable", "requests_per_minute"])
def test_a_misplaced_key_is_not_printed(folder, key):
    with pytest.raises(UsageError, match=key) as raised:
        load(folder, f'{CONFIG}{key} = "sk-Secret0123456789"')
    assert "Secret" not in str(raised.value)


def test_starting_kernels_are_found_by_their_problems_names(folder):
    (folder / "old").mkdir()
    text = CONFIG.replace("skip_ids", 'start_from = "old"\nsource_gpu = "A100"\nskip_ids')
    for name in ("1_Sum.py", "3_Sum.cpp.py"):
        (folder / "old" / name).write_text(f"# {name}\n{FIXED}")
    with pytest.raises(UsageError, match="needs one kernel for level1/5_Sum, not 0"):
        load(folder, text)
    (folder / "old" / "level_1_problem_5_sample_0_kernel.py").write_text(FIXED)
    start = load(folder, text).tasks["level1/3_Sum"].start
    assert start.source.startswith("# 3_Sum.cpp.py") and start.gpu == "A100"


VALUES = st.recursive(
    st.booleans() | st.integers(-2, 10**20) | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)
PLACES = [
    *((key,) for key in SweepConfig.model_fields),
    *(("models", 1, key) for key in ModelEntry.model_fields),
    *(("problems", 0, key) for key in ProblemsEntry.model_fields if key != "path"),
    *(("settings", key) for key in ("limits", "baselines", "sizes", "seed")),
]


@settings(max_examples=150)
@given(st.sampled_from(PLACES), VALUES)
def test_any_value_is_taken_or_refused_by_its_key(folder, place, value):
    table = config = tomllib.loads(CONFIG)
    for part in place[:-1]:
        table = table[part]
    table[place[-1]] = value
    try:
        sweep = load(folder, tomli_w.dumps(config))
    except UsageError as error:
        assert re.search(r"c\.toml, line \d+: ", str(error))
    else:
        assert next(sweep.cells("cpp")).id


@settings(max_examples=100)
@given(st.integers(0, len(CONFIG)), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_raises_nothing_but_a_usage_error(folder, start, length, junk):
    data = CONFIG.encode()
    with contextlib.suppress(UsageError):
        assert load(folder, data[:start] + junk + data[start + length :]).tasks


@given(st.lists(st.tuples(st.text(), st.text()), min_size=2, max_size=2, unique=True))
def test_ids_are_safe_and_distinct(names):
    ids = {Cell(label, problem, "cpp", "all", 1).id.lower() for label, problem in names}
    assert len(ids) == 2
    assert all(re.fullmatch(r"\w[\w-]{8,200}", id_, re.ASCII) for id_ in ids)


def test_the_manual_has_every_key():
    manual = (ROOT / "docs" / "sweeps.md").read_text()
    keys = [key for table in (SweepConfig, ProblemsEntry, ModelEntry) for key in table.model_fields]
    assert [key for key in keys if not re.search(rf"`\[*{key}\]*`", manual)] == []
    assert SweepConfig.model_validate(tomllib.loads(re.search(r"```toml\n([^`]*)", manual)[1]))


def test_a_dry_run_needs_no_key_and_writes_nothing(folder, command):
    load(folder, CONFIG)
    shown = command("sweep", folder / "c.toml", "--dry-run").out
    assert "größer (chat/big)" in shown and "episodes: 24, of which 24 are to run" in shown
    episodes = command("sweep", folder / "c.toml", "--dry-run", "--json").json["episodes"]
    assert [each["tools"] for each in episodes].count("one_shot") == 12
    assert not (folder / "runs").exists()
