"""`tunefarm serve` and `tunefarm measure`, as real processes."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from drill_service import drill
from rig import EXAMPLES
from service_kit import RIVALS, Service, variant
from support import ROOT, cli_json, run_cli
from tunefarm import InputError, LocalFarm, Log, Session, load_best
from tunefarm.service.server import listen

SIX = ["fast.c", "slow.c", "typo.c", "crash.c", "short.c", "once.c"]
SQUARES, DOUBLE = "/v1/workloads/squares/candidates", "/v1/workloads/double/candidates"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    log = tmp_path_factory.mktemp("service") / "log.jsonl"
    limits = ["--max-queue", 2, "--max-body-bytes", 5000, "--run-timeout", 120]
    with Service(RIVALS / "squares.py", EXAMPLES / "double.py", "--log", log, *limits) as service:
        yield service
    assert service.process.returncode == 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_six_rivals_fare_alike_from_python_the_command_and_http(service, tmp_path):
    folder = shutil.copytree(RIVALS, tmp_path / "rivals")
    texts = {name: (folder / name).read_text() for name in SIX}
    with Session(folder / "squares.py") as session:
        results = [session.measure(source=text, name=name).result for name, text in texts.items()]
        winner = session.confirm()
    command = ["measure", "squares.py", *SIX, "--log", tmp_path / "log.jsonl"]
    printed = cli_json(*command, cwd=folder)
    statuses, posted = zip(*(service.ask(SQUARES, {"source": texts[n], "name": n}) for n in SIX), strict=True)

    verdicts = [(each.error_no, each.cause, each.checked) for each in results]
    assert [(number, checked) for number, _, checked in verdicts] == [
        (number, not number) for number in (0, 0, 2, 4, 5, 5)
    ]
    for trials in (printed["trials"], posted):
        assert [(each["error_no"], each["cause"], each["checked"]) for each in trials] == verdicts
        assert [each["name"] for each in trials] == SIX
        typo, crash, short = (each["message"] for each in trials[2:5])
        assert (
            typo.startswith("typo.c:2:") and "SIGSEGV" in crash and re.search(r"4098.*expected.*held", short)
        )
    served = service.ask("/v1/workloads/squares/best")[1]
    assert set(statuses) == {200}
    assert {winner.name, printed["best"]["name"], served["name"], served["best"]["name"]} == {"fast.c"}
    assert winner.source == served["source"] == texts["fast.c"]

    table = run_cli(*command, cwd=folder).stdout
    assert re.search(r"1 .* to .* fast.c +winner, checked, confirmed\n +2 .* slow.c", table)
    assert re.search(r"failed +crash.c +run-time error: signal", table)
    assert len(list(Log(tmp_path / "log.jsonl").trials())) == 6

    shutil.rmtree(folder)
    assert cli_json("export", "log.jsonl", "-o", "k.so", cwd=tmp_path)["checked"]
    x, y = np.arange(4099, dtype="float32"), np.zeros(4099, "float32")
    load_best(tmp_path / "log.jsonl")(x, y, 4099)
    np.testing.assert_array_equal(y, x * x)
    use = "import numpy as np, tvm_ffi; x = tvm_ffi.from_dlpack(a := np.full(4099, 3, 'f4')); y = a * 0"
    use += "; tvm_ffi.load_module('./k.so')['main'](x, tvm_ffi.from_dlpack(y), 4099); assert (y == 9).all()"
    subprocess.run([sys.executable, "-c", use], cwd=tmp_path, check=True)


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Basic {}", "Bearer \xe9"])
def test_every_route_needs_the_token(service, header):
    for method, route in [("GET", "/openapi.json"), ("GET", "/v1/workloads"), ("POST", SQUARES)]:
        with closing(service.connect()) as connection:
            headers = {"Authorization": header.format(service.token)} if header else {}
            connection.request(method, route, headers=headers)
            assert connection.getresponse().status == 401


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/workloads/sqares/candidates", {"config": {}}, 404, "squares"),
        (SQUARES, None, 405, "Not Allowed"),
        (SQUARES, b"{", 422, "JSON"),
        (SQUARES, b"[" * 4000, 400, "body"),
        (SQUARES, {}, 422, '"source"'),
        (SQUARES, {"sorce": ""}, 422, "sorce"),
        (SQUARES, {"source": 1}, 422, "source"),
        (SQUARES, {"source": "\ud800"}, 422, "nicode"),
        (SQUARES, {"source": "", "name": "n" * 256}, 422, "255"),
        (DOUBLE, {"config": {"TILE": 1 << 70}}, 422, "64-bit"),
        (DOUBLE, {"config": {"TILE": json.loads("[" * 99 + "]" * 99)}}, 422, "Knob values"),
        (SQUARES, {"source": " " * 5000}, 413, "5,000"),
        (SQUARES, [b" " * 3000] * 2, 413, "5,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_in_a_request_gets_its_cause(service, route, body, status, cause):
    found, answer = service.ask(route, body)
    assert found == status and cause in answer["error"]


@pytest.mark.parametrize(
    "config", [{"TILE": 8}, {"TILE": 16, "UNROL": 4}, {}, {"TILE": "x"}, {"@source": "0"}]
)
def test_knobs_that_the_space_refuses_are_an_invalid_config(service, config):
    status, trial = service.ask(DOUBLE, {"config": config})
    assert (status, trial["cause"]) == (200, "invalid_config")


def test_it_describes_itself(service):
    description = service.ask("/openapi.json")[1]
    answers = description["paths"]["/v1/workloads/{name}/candidates"]["post"]["responses"]
    assert {"200", "401", "413", "429"} <= answers.keys() and description["security"]
    listed = service.ask("/v1/workloads")[1]
    assert [each["knobs"] for each in listed["workloads"]] == [{}, {"TILE": [8, 16, 32]}]
    assert listed["limits"] == {"max_body_bytes": 5000, "max_queue": 2}


def test_clients_that_hang_up_keep_their_places_and_their_trials(service, tmp_path):
    gate = tmp_path / "gate"
    held = f'#include <unistd.h>\nvoid run() {{ while (access("{gate}", F_OK)) usleep(9999); _exit(%d); }}'
    for number in (1, 2):
        with closing(service.connect()) as connection:
            service.send(connection, DOUBLE, {"source": held % number, "name": "held"})
            time.sleep(0.5)
    try:
        wait_until(lambda: service.ask(DOUBLE, {})[0] == 429)
    finally:
        gate.touch()
    wait_until(lambda: [each.name for each in Log(service.announced["log"]).trials()].count("held") == 2)
    wait_until(lambda: service.ask(DOUBLE, {})[0] == 422)


def test_the_manuals_curl_commands_run(service):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/serve.md").read_text(), re.DOTALL)
    where = {"URL": service.announced["url"], "TUNEFARM_TOKEN": service.token, "no_proxy": "127.0.0.1"}
    printed = subprocess.check_output(["sh", "-e"], input=script, text=True, env=os.environ | where)
    knobs, source, best = map(json.loads, printed.splitlines())
    assert knobs["checked"] and source["checked"] and best["confirmed"]


def test_it_serves_https_in_front_of_a_farm(tmp_path):
    run_cli("certs", tmp_path / "certs", "--host", "127.0.0.1")
    folder = tmp_path / "certs" / "tracker"
    trust = ssl.create_default_context(cafile=folder / "ca.pem")
    with LocalFarm(1) as farm:
        where = ["--tracker", f"127.0.0.1:{farm.port}", "--key", farm.key, "--log", tmp_path / "log.jsonl"]
        with (
            Service(RIVALS / "squares.py", "--tls", folder, *where) as service,
            closing(service.connect(trust)) as connection,
        ):
            status, trial = service.ask(SQUARES, {"source": variant("fast", 0)}, connection)
    assert (status, trial["checked"]) == (200, True)
    assert next(Log(tmp_path / "log.jsonl").trials()).result.device.startswith("127.0.0.1:")


def test_plain_http_beyond_loopback_is_refused_before_anything_listens(monkeypatch):
    monkeypatch.setattr("socket.create_server", create := Mock())
    with pytest.raises(InputError, match="--insecure"):
        listen("0.0.0.0", 0, None, insecure=False)
    assert not create.called
    assert listen("0.0.0.0", 0, None, insecure=True) is create.return_value


def test_a_killed_server_loses_no_answered_trial(tmp_path):
    outcome = drill(tmp_path, 30)
    assert (outcome.answered, outcome.not_logged_once, outcome.wrong_verdicts) == (30, 0, 0)
    assert outcome.resent and outcome.has_winner
