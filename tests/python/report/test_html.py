import json
import random
import shutil
from types import SimpleNamespace

import pytest

from support import ROOT, cli_json
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.results import MeasureResult
from tunefarm.report import analysis
from tunefarm.report.html import write_report
from tunefarm.support.errors import InputError

SAMPLE = ROOT / "tests/python/samples/log-v1.jsonl"
MARKUP = "</title></svg><img src=x onerror=alert(1)><b>&amp;$\\frac$\"'"
SECTIONS = [
    *("Convergence", "Where the time went", "Failures by cause", "How close the leaders are"),
    *("Predicted against measured", "Top candidates", "Effect of each knob"),
]


def candidates():
    """Only `tile` decides the time."""
    rng = random.Random(0)
    for number in range(40):
        tile = 1 << number % 4
        config = {"tile": tile, MARKUP: rng.choice(["<i>$a^$", "b"]), "split": [number, 1]}
        yield config, [1e-3 / tile * rng.uniform(1, 1.1) for _ in range(3)] if number % 10 else None


def write_ours(path):
    shutil.copy(SAMPLE, path)
    info = WorkloadInfo(key='k"><b>', name=MARKUP, kind="c", target={"kind": "llvm"})
    for config, costs in candidates():
        result = MeasureResult(costs=tuple(costs or ()), all_cost=1.0, build_seconds=0.5)
        if not costs:
            result = MeasureResult(error_no=result.error_no.COMPILE_HOST, error_msg=MARKUP, cause=MARKUP)
        Log(path).append(SimpleNamespace(info=info, config=config), result, predicted=config["tile"])


def write_autotvm(path):
    with open(path, "w") as file:
        for config, costs in candidates():
            record = {
                "input": ["cuda", MARKUP, [], {}],
                "config": {"entity": [[name, "ot", value] for name, value in config.items()]},
                "result": [costs or [1e9], 0 if costs else 2, 1.0, 0.0],
            }
            print(json.dumps(record), file=file)


@pytest.mark.parametrize("write", [write_ours, write_autotvm])
def test_the_page_works_offline_and_shows_markup_as_text(browser, tmp_path, write):
    write(tmp_path / "log")
    output = tmp_path / "report.html"
    assert cli_json("report", tmp_path / "log", "-o", output)["output"] == str(output)
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(output.as_uri())
    article = page.locator("article").first
    assert article.locator("h2").inner_text() == MARKUP
    assert article.locator("h3").all_inner_texts() == SECTIONS
    assert article.locator("figcaption code").first.inner_text() == "tile"
    assert "<i>$a^$" in article.locator("svg text").all_text_contents()
    assert "of pairs are in the right order" in article.inner_text()
    assert all(chart.bounding_box()["height"] > 100 for chart in page.locator(".chart svg").all())
    assert page.locator("img, b, i, script").count() == 0
    assert events == [output.as_uri()]
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ([0], "0 records"),
        ([1, 6, 7], "no trial succeeded"),
        ([1, 2], "4.1 ms"),
        (range(10), "as fast as untuned"),
    ],
)
def test_small_and_failed_logs_have_a_report(tmp_path, lines, text):
    sample = SAMPLE.read_text().splitlines(keepends=True)
    (tmp_path / "log").write_text("".join(sample[number] for number in lines))
    write_report(Log(tmp_path / "log"), tmp_path / "report.html")
    assert text in (tmp_path / "report.html").read_text()


def test_only_an_earlier_report_is_replaced(tmp_path):
    path, output = tmp_path / "log", tmp_path / "report.html"
    path.write_text(SAMPLE.read_text().splitlines()[0])
    output.write_text("<!doctype html><title>mine</title>")
    with pytest.raises(InputError, match="also an input"):
        write_report(Log(path), path, force=True)
    with pytest.raises(InputError, match="--force"):
        write_report(Log(path), output)
    write_report(Log(path), output, force=True)
    assert write_report(Log(SAMPLE), output).records == 6


def test_a_knob_gets_no_credit_for_having_many_values(tmp_path):
    write_autotvm(tmp_path / "log")
    effects = {
        each.name: each.explained for each in analysis.knob_effects(list(Log(tmp_path / "log").trials()))
    }
    assert effects.pop("tile") > 0.99
    assert set(effects) == {MARKUP, "split[0]"}
    assert max(effects.values()) < 0.2


def test_the_time_spent_adds_up():
    parts = analysis.time_spent(list(Log(SAMPLE).trials()))
    expected = {
        "Building": 1,
        "Timing": 0.75,
        "Timeouts": 0.5,
        "Other failures": 0.5,
        "Dismissing losers": 0.25,
    }
    assert parts == expected
