import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_file_that_the_architecture_names_exists():
    named = re.findall(
        r"`([a-z_]+/[a-z_/]+\.(?:py|txt))`", (ROOT / "docs/architecture.md").read_text()
    )
    places = [ROOT, ROOT / "src/kettle"]

    assert len(named) > 20
    assert [name for name in named if not any((place / name).exists() for place in places)] == []
