"""What differs between browsers, in a real Firefox."""

import shutil
import threading

import pytest
from support.event_logs import SECOND, Log, correct, failed, sample
from support.firefox import open_firefox, until

from kettle.report.server import ReportServer
from kettle.report.site import Site

PROGRAM = shutil.which("firefox") or shutil.which("firefox-esr")
pytestmark = pytest.mark.skipif(PROGRAM is None, reason="needs firefox on PATH")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with open_firefox(PROGRAM, tmp_path_factory.mktemp("firefox")) as firefox:
        yield firefox


@pytest.fixture(params=["file", "server"])
def report(request, tmp_path):
    """Its address, its one kernel's pages, and that kernel, which differs in each test."""
    source = f"# μ <b> {tmp_path.name}\n{SECOND}"
    Log(tmp_path).submit(correct(), source)
    sample(tmp_path, "other", failed())
    site = Site([tmp_path], tmp_path / "report")
    site.refresh()
    pages = [page for page in site.pages if "twice_relu" in page]
    with ReportServer(site, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"{site.out.as_uri()}/" if request.param == "file" else server.url, pages, source
        server.shutdown()


def test_copy_and_download_give_the_exact_source(firefox, report):
    address, pages, source = report
    saved = firefox.downloads / "solution.py"
    assert len(pages) == 2
    for page in pages:
        firefox.ask("Navigate", url=address + page)
        firefox.act("ElementClick", "[download]")
        until(lambda: saved.exists() and saved.stat().st_size)
        assert saved.read_bytes() == source.encode()
        saved.unlink()
        firefox.act("ElementClick", ".copy")
        status = "document.querySelector('.kernel [role=status]').textContent"
        assert until(lambda status=status: firefox.evaluate(status)) == "Copied"
        assert firefox.paste() == source


def test_a_filter_outlives_a_reload(firefox, report):
    firefox.ask("Navigate", url=f"{report[0]}episodes.html")
    firefox.act("ElementClick", "option[value=failed]")
    assert firefox.evaluate("location.search") == "?episodes.outcome=failed"
    firefox.ask("Refresh")
    assert firefox.evaluate("document.querySelector('output').value") == "1 of 2"
