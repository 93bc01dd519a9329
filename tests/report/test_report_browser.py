"""The pages in a real Chromium, opened from files with the network off."""

import json
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from support.event_logs import MACHINE, SECOND, Log, correct, failed, faster, sample, whole_episode

from kettle.records.analysis import Counters, Hint, KernelTime, Occupancy, Profile, Stall
from kettle.records.device import Device
from kettle.records.events import StartingPoint, ToolCall, ToolSpec
from kettle.records.job import Problem, Settings
from kettle.records.result import WorkloadResult
from kettle.report.server import ReportServer
from kettle.report.site import Site, write_report
from kettle.runs.episode_log import EpisodeLog

QUIET_START = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=60_000)

PAGES = ("index", "list", "problem", "episode")
MARKUP = """"'></pre></title></svg><img class=planted src=x><script>window.ran=1</script>{{7*7}}"""
HOSTILE = f"{MARKUP}\x1b[31m\u202e{'w' * 300}"
HOSTILE_SOURCE = f"# {HOSTILE} μ\r\nx = '''#include {HOSTILE}'''"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_START)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails the test on any console message, script error or request for more than the page."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    faults = []

    def check(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            faults.append(request.url)

    page.on("request", check)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.message))
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    run = tmp_path_factory.mktemp("plain")
    whole_episode(run)
    return pages_of(run)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Hostile text in every field that holds text, and in the folders' names."""
    run = tmp_path_factory.mktemp("hostile") / "<img class=planted src=x>"
    device = Device(kind="cuda", name=HOSTILE, memory_bytes=1)
    log = Log(
        run,
        '"><img class=planted src=x> #?%41',
        episode_id=HOSTILE,
        model=HOSTILE,
        problem=Problem(name=HOSTILE, source=HOSTILE_SOURCE, variant=HOSTILE),
        settings=Settings(sizes=(HOSTILE,)),
        machine=MACHINE.model_copy(update={"device": device, "versions": {HOSTILE: HOSTILE}}),
        tools=(ToolSpec(name=HOSTILE, description=HOSTILE, parameters={}),),
        system_prompt=HOSTILE,
        user_prompt=HOSTILE,
        tool_set=HOSTILE,
        regraded_from=HOSTILE,
        start=StartingPoint(source=HOSTILE, gpu=HOSTILE),
    )
    log.provider_failed(HOSTILE)
    arguments = json.dumps({"kernel_code": "'\ud800'", HOSTILE: "\ud800"})
    log.reply(ToolCall(id="call", name=HOSTILE, arguments=arguments), text=HOSTILE)
    log.feedback(HOSTILE)
    kernel = KernelTime(
        name=HOSTILE,
        own=True,
        launches=1,
        time_us=1,
        occupancy=Occupancy(theoretical=1, limited_by=HOSTILE),
        counters=Counters(stalls=(Stall(reason=HOSTILE, share=1),)),
    )
    hint = Hint(code=HOSTILE, advice=HOSTILE, evidence=HOSTILE)
    profile = Profile(kernels=(kernel,), hints=(hint,), counters_missing=HOSTILE)
    log.finish(HOSTILE, HOSTILE, outcome=profile, kernel_id=HOSTILE)
    log.use(HOSTILE, HOSTILE, HOSTILE, reasoning=HOSTILE, outcome=correct())
    result = failed(reason=HOSTILE, message=HOSTILE).model_copy(update={"flags": (HOSTILE,)})
    log.submit(result, HOSTILE_SOURCE)
    Log(run, "<img class=planted src=y>").path.write_text("torn\n")
    start = EpisodeLog.read(log.path).started
    alike = {name: getattr(start, name) for name in ("settings", "machine", "tool_set")}
    passed = faster(2, environment=None, flags=(HOSTILE,))
    sample(run, start.problem, passed, cost_usd=1, label=f"{HOSTILE}2", **alike)
    sample(run, f"{HOSTILE}/{HOSTILE}", passed, label=f"{HOSTILE}2", **alike)
    return pages_of(run, "img-*")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Three models on six problems, in two runs."""
    runs = [tmp_path_factory.mktemp("monday"), tmp_path_factory.mktemp("tuesday")]
    for number in (1, 2, 3, 9, 10, 11):
        problem = Problem(name=f"p{number}", source="", level=1 if number < 9 else 2)
        sample(runs[0], problem, faster(2), model="steady", cost_usd=0.1)
        sample(runs[0], problem, faster(number) if number > 3 else failed(), model="bold")
        sample(runs[1], problem, "gave_up", model="hopeless", cost_usd=2)
    return write_report(runs, runs[0] / "report")


def pages_of(run, episode="*"):
    out = write_report([run], run / "report").parent
    patterns = ("index.html", "episodes.html", "problems/*", f"episodes/{episode}")
    return {name: min(out.glob(glob)).as_uri() for name, glob in zip(PAGES, patterns, strict=True)}


def names_in(table):
    """The first line of each visible row's heading."""
    headings = table.locator("tbody:visible tr:first-child th").all_inner_texts()
    return [heading.split("\n")[0].strip() for heading in headings]


def test_a_page_shows_each_size_their_mean_and_both_passes(page, tmp_path):
    win, loss = (correct(us).timing for us in (125.0, 2000.0))
    apart = loss.solution.model_copy(update={"forward_us": 600.0, "backward_us": 1400.0})
    loss = loss.model_copy(update={"solution": apart, "speedup_ci": (0.49, 0.51)})
    rows = [
        WorkloadResult(name=name, verdict="correct", timing=timing)
        for name, timing in (("small", win), ("large", loss))
    ]
    settings = Settings(sizes=("small", "large"), timed="all", backward=True)
    Log(tmp_path, settings=settings).submit(correct(timing=loss, workloads=rows))
    pages = pages_of(tmp_path)

    page.goto(pages["episode"])
    expect(page.locator("h1")).to_contain_text("2.00×")
    expect(page.locator("#workloads tbody tr")).to_contain_text(["8.00×", "slower"])
    expect(page.locator("#timing .spread").first).to_contain_text("Backward1,400 μs")
    page.goto(pages["index"])
    expect(page.locator("body")).to_contain_text("forward and backward")


def test_links_lead_from_the_index_to_a_turn_and_back(page, plain):
    page.goto(plain["index"])
    page.get_by_role("link", name="4.00×").click()
    expect(page.locator("h1")).to_have_text("Correct, and 4.00× as fast as eager PyTorch.")
    targets = page.eval_on_selector_all(
        "[href^='#']", "all => all.map(a => a.getAttribute('href'))"
    )
    ids = page.eval_on_selector_all("[id]", "all => all.map(element => '#' + element.id)")
    assert set(targets) <= set(ids)
    assert len(set(ids)) == len(ids)
    page.locator("#timeline a[href='#turn-4']").first.click()
    expect(page.locator("#turn-4:target")).to_be_in_viewport()
    for link, heading in (
        ("twice_relu", "twice_relu"),
        ("openai/example", "Correct, and 4.00×"),
        ("Episodes", "1 episode"),
        ("twice_relu", "Correct, and 4.00×"),
        ("Leaderboard", "1 of 1 correct"),
        ("twice_relu", "twice_relu"),
    ):
        page.locator("a", has_text=link).first.click()
        expect(page.locator("h1")).to_contain_text(heading)


def test_columns_sort_by_keyboard_with_missing_figures_last(page, sweep):
    page.goto(sweep.as_uri())
    scores = page.locator("#board-1-scores-view")
    assert names_in(scores) == ["bold", "steady", "hopeless"]
    scores.get_by_role("button", name="vs eager").press("Enter")
    assert names_in(scores) == ["bold", "steady", "hopeless"]
    page.keyboard.press("Space")
    assert names_in(scores) == ["steady", "bold", "hopeless"]
    expect(scores.locator("[aria-sort=ascending]")).to_contain_text("vs eager")

    grid = page.locator("#board-1-grid")
    assert names_in(grid) == ["p1", "p2", "p3", "p9", "p10", "p11"]
    grid.get_by_role("button", name="bold").click()
    assert names_in(grid)[:3] == ["p11", "p10", "p9"]
    grid.get_by_role("button", name="Problem").click()
    assert names_in(grid) == ["p1", "p2", "p3", "p9", "p10", "p11"]


def test_the_leaderboard_switches_views_breaks_down_and_filters(page, sweep):
    page.goto(sweep.as_uri())
    sheet = page.locator("#board-1-scores")
    expect(sheet.get_by_text("$12.00")).to_be_hidden()
    sheet.get_by_role("radio", name="Scores").press("ArrowLeft")
    expect(sheet.get_by_text("$12.00")).to_be_visible()
    sheet.get_by_role("searchbox").fill("TUESDAY")
    assert names_in(sheet) == ["hopeless"]
    sheet.get_by_role("searchbox").fill("bold")
    sheet.get_by_role("radio", name="Scores").check()
    sheet.get_by_label("Breakdown").select_option("By level")
    assert names_in(sheet) == ["level 1", "level 2"]
    expect(sheet.locator("tbody:visible td:nth-child(3) b")).to_have_text(["0 %", "100 %"])


def test_episodes_filter_by_words_and_by_choice(page, sweep):
    page.goto(sweep.with_name("episodes.html").as_uri())
    page.get_by_label("Verdict").select_option("Rejected")
    assert names_in(page) == ["p1", "p2", "p3"]
    expect(page.get_by_role("status")).to_have_text("3 of 18")
    page.get_by_role("searchbox").fill("p2 bold")
    assert names_in(page) == ["p2"]
    page.get_by_label("Model").select_option("steady")
    expect(page.get_by_role("status")).to_have_text("Nothing matches")


def test_a_view_is_shared_by_its_address(page, sweep):
    def open_again():
        address = page.url
        page.goto("about:blank")
        page.goto(address)

    page.goto(sweep.with_name("episodes.html").as_uri())
    page.get_by_label("Outcome").select_option("failed")
    expect(page.get_by_role("status")).to_have_text("9 of 18")  # rejected, or not submitted
    page.get_by_role("searchbox").fill("p1")
    for _ in range(2):
        page.get_by_role("button", name="Problem").click()
    assert page.url.endswith("?episodes.outcome=failed&episodes.search=p1&episodes.sort=-problem")
    open_again()
    assert names_in(page) == ["p11", "p10", "p1", "p1"]

    page.goto(f"{sweep.as_uri()}?board-1-scores.by=gone&board-1-grid.sort=gone")
    sheet = page.locator("#board-1-scores")
    sheet.get_by_role("radio", name="Cost").check()
    sheet.get_by_role("button", name="Cost").click()
    open_again()
    assert names_in(sheet) == ["hopeless", "steady", "bold"]


def test_all_the_navigation_is_in_view_on_a_phone(page, plain):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(plain["episode"])
    links = page.locator("nav a").all()
    assert len(links) == 7
    for link in links:
        expect(link).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [360, 700])
def test_the_focus_is_never_behind_the_sticky_column(page, sweep, width):
    hidden = """() => {
        const focused = document.activeElement, box = focused.getBoundingClientRect();
        const edge = document.elementFromPoint(box.left + 1, box.top + box.height / 2);
        return focused.closest("table") && !focused.contains(edge) && focused.textContent;
    }"""
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(sweep.as_uri())
    page.locator("#board-1-grid button").last.focus()
    for key in ["Tab"] * 8 + ["Shift+Tab"] * 30:
        page.keyboard.press(key)
        assert not page.evaluate(hidden)


def test_marks_stand_where_the_axes_say_and_a_legend_picks_one_out(page, sweep):
    def middle(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    page.goto(sweep.as_uri())
    chart = page.locator("#board-1-cost")
    (x, _), (_, y) = (middle(chart.get_by_text(tick, exact=True)) for tick in ("$0.10", "2×"))
    assert middle(chart.locator("g .shape").first) == pytest.approx((x, y), abs=2)
    page.locator("#board-1-fast li", has_text="bold").focus()
    expect(page.locator("#board-1-fast .curve.dimmed")).to_have_count(2)
    shapes = page.locator("#board-1-fast li path").evaluate_all(
        "all => all.map(p => p.getAttribute('d'))"
    )
    assert len(set(shapes)) == 3


def test_without_a_script_every_figure_shows_and_no_dead_control(browser, sweep):
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(sweep.as_uri())
        assert page.get_by_text("$12.00").is_visible()
        assert page.locator(":is(input, select, button):visible").count() == 0


def test_a_served_page_follows_the_run_and_keeps_the_readers_place(browser, tmp_path):
    for name in ("p1", "p2", "other"):
        sample(tmp_path, name, faster(2))
    server = ReportServer(Site([tmp_path], tmp_path / "report"), "127.0.0.1", 0)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server, browser.new_context() as context:
        page, messages, requests = context.new_page(), [], set()
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error.message))
        page.on("request", lambda request: requests.add(request.url))
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(f"{server.url}episodes.html")
        page.get_by_role("button", name="Speedup").click()
        page.get_by_role("searchbox").fill("p3")
        page.locator(".scroll").evaluate("box => box.scrollLeft = 100")
        sample(tmp_path, "p3", faster(2))
        sample(tmp_path, "p33", faster(5))
        expect(page.locator("h1")).to_have_text("5 episodes")
        assert names_in(page) == ["p33", "p3"]
        expect(page.get_by_role("searchbox")).to_be_focused()
        assert page.locator(".scroll").evaluate("box => box.scrollLeft") == 100
        assert (messages, requests) == ([], {f"{server.url}episodes.html"})
        server.shutdown()


def test_long_parts_are_folded_and_failures_open(page, plain):
    page.goto(plain["episode"])
    reasoning = page.locator("#turn-1 .prose")
    expect(reasoning).to_be_hidden()
    expect(page.get_by_text('identifier "count" is undefined')).to_be_visible()
    expect(page.get_by_text("HTTP 503")).to_be_visible()
    expect(page.locator("#turn-2 del")).to_contain_text("i < count")
    expect(page.locator("#turn-2 ins")).to_be_visible()
    page.get_by_role("button", name="Expand all").click()
    expect(reasoning).to_be_visible()
    page.get_by_role("button", name="Collapse all").click()
    expect(page.locator("#turns details[open]")).to_have_count(0)


def test_the_keyboard_reaches_folds_and_buttons(page, plain):
    page.goto(plain["episode"] + "#turn-1")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#turn-1 .prose")).to_be_visible()
    expect(page.locator(":focus")).to_have_css("outline-style", "solid")
    page.get_by_role("link", name="Kernel", exact=True).press("Enter")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == SECOND


def test_copy_and_download_give_the_exact_source(page, hostile):
    page.goto(hostile["episode"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == HOSTILE_SOURCE
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "solution.py"
    assert download.value.path().read_bytes() == HOSTILE_SOURCE.encode()


def test_without_a_clipboard_copy_selects_the_source(page, plain):
    page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
    page.goto(plain["episode"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_contain_text("Selected")
    assert page.evaluate("getSelection().toString()").strip() == SECOND.strip()


@pytest.mark.parametrize("name", PAGES)
def test_hostile_text_stays_text(page, hostile, name):
    page.goto(hostile[name])
    assert page.locator(".planted").count() == 0
    assert page.locator("script").count() == 1
    assert page.evaluate("window.ran") is None
    assert f"{MARKUP}\\x1b[31m\\u202e" in page.locator("main").inner_text()
    assert not {"\x1b", "\u202e"} & set(page.content())


def test_the_policy_stops_a_script_that_is_not_the_pages_own(browser, plain):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto(plain["episode"])
        with page.expect_console_message(lambda message: "Content Security" in message.text):
            page.evaluate(
                "document.body.append(Object.assign("
                "document.createElement('script'), {textContent: 'window.ran = 1'}))"
            )
        assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("width", [360, 1000])
def test_nothing_overflows_the_screen(page, plain, hostile, width):
    page.set_viewport_size({"width": width, "height": 800})
    for url in (*plain.values(), *hostile.values()):
        page.goto(url)
        page.eval_on_selector_all("details", "all => all.forEach(fold => fold.open = true)")
        widths = "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.id)"
        assert page.eval_on_selector_all("html, .card", widths) == [], url


def test_the_theme_follows_the_system(page, plain):
    page.goto(plain["episode"])
    reds = "s => [s.color, s.backgroundColor].map(colour => +colour.match(/\\d+/)[0])"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ink, paper = page.evaluate(f"({reds})(getComputedStyle(document.body))")
        assert (paper - ink if scheme == "light" else ink - paper) > 150
