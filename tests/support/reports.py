"""What `kettle scores` prints, and what a report's pages say."""

import html
import json
import re

import typer
from typer.testing import CliRunner

from kettle.cli.results import scores_command
from kettle.report.site import write_report


def scores(*words):
    app = typer.Typer()
    app.command()(scores_command)
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def rows(*words):
    return json.loads(scores(*words, "--json"))["scores"]


def values(row, *names):
    return [row["figures"][name]["value"] for name in names]


def words(page):
    """The text of a page, with single spaces."""
    markup = page.read_text(encoding="utf-8")
    markup = re.sub(r"<(style|script)>.*?</\1>|</?span[^>]*>|<wbr>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def index_words(*runs):
    return words(write_report(runs, runs[0] / "report"))
