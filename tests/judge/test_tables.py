"""The tables of reasons and flags hold all that the source gives, and the manual explains them."""

import re
from pathlib import Path

import kettle
from kettle.records.flags import FLAGS
from kettle.records.job_record import Failure
from kettle.records.reasons import REASONS, party_of, row_of

SOURCE = "".join(path.read_text() for path in Path(kettle.__file__).parent.rglob("*.py"))
MANUAL = (Path(__file__).parents[2] / "docs" / "verdicts.md").read_text()


def test_each_reason_in_the_source_has_a_row():
    verdicts = "|".join({row.verdict for row in REASONS})
    given = re.findall(
        rf'(?:JobFailed\(|verdict=)\s*"({verdicts})",\s+(?:reason=)?"(\w+)",', SOURCE
    )
    failures = [Failure(verdict=verdict, reason=reason, message="") for verdict, reason in given]

    assert len(failures) > 30
    assert [each for each in failures if not row_of(each).covers(each.reason)] == []


def test_each_flag_in_the_source_has_a_row():
    given = set(re.findall(r'flags\.(?:add|append)\("(\w+)"\)', SOURCE))
    assert given and given <= set(FLAGS)


def test_the_manual_names_each_reason_and_flag():
    names = [name for row in REASONS for name in row.names.split() if "*" not in name]
    assert [name for name in (*names, *FLAGS) if f"`{name}`" not in MANUAL] == []


def test_a_missing_package_is_not_a_broken_machine():
    def party(reason):
        return party_of(Failure(verdict="harness_error", reason=reason, message=""))

    assert [party(reason) for reason in ("no_triton", "no_judge", "from_a_later_release")] == [
        "request",
        "machine",
        "machine",
    ]
