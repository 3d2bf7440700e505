import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from farm.peers import HOST, tracker_thread
from tunefarm.farm.client import TrackerClient

MARKUP = '<img/src=x/onerror="document.title=1"><b>\\bold'


def test_metrics_and_health(connect):
    with tracker_thread() as (port, http_port), TrackerClient(HOST, port) as client:
        connect(port).offer(MARKUP, 7001)
        client.report(client.lease(MARKUP, wait_seconds=5).address, measured=12)
        connect(port).offer("sick", 7002)
        client.report(
            sick := client.lease("sick", wait_seconds=5).address, failure=MARKUP, failed_control=True
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://{HOST}:{http_port}/healthz").read() == b"ok\n"
        text = opener.open(f"http://{HOST}:{http_port}/metrics").read().decode()
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["tunefarm_devices", MARKUP, "busy"] == 1 and samples["tunefarm_leases_total",] == 2
    assert samples["tunefarm_candidates_total",] == 12
    labels = [set(name) for name in samples if name[0] == "tunefarm_device_set_aside"]
    assert labels == [{"tunefarm_device_set_aside", "sick", sick, f"it fails its control: {MARKUP}"}]


def test_the_page_is_live_and_shows_markup_as_text(browser, connect):
    from playwright.sync_api import expect

    page = browser.new_page()

    def shows(selector, text):
        expect(page.locator(selector)).to_contain_text(text, timeout=20_000)

    with tracker_thread() as (port, http_port), TrackerClient(HOST, port) as client:
        page.goto(f"http://{HOST}:{http_port}/")
        shows("#devices", "No devices yet")
        connect(port).offer(MARKUP, 7001)
        client.report(client.lease(MARKUP, wait_seconds=5, client=MARKUP).address, failure=MARKUP)
        for table in ("#failures", "#devices", "#queues"):
            shows(table, MARKUP)
        shows("#devices .state", "busy")
        assert page.locator("img, b").count() == 0
        page.fill("#filter", "no such thing")
        shows("#devices", "No device matches")
    shows("#tracker", "not answering")
