import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "command_reference.py"


def test_the_page_is_what_the_commands_say_today():
    script = runpy.run_path(str(SCRIPT))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "Run `make docs`."
