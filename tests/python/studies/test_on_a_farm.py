import pytest

from farm.peers import stock_device, until
from support import ROOT, cli_json
from tunefarm import InputError, LocalFarm, RPCRunner, SetupError, compare, scale, suite
from tunefarm.records.log import Log

EXAMPLES = ROOT / "configs" / "studies"
SUITE = """
[[benchmark]]
label = "sum"
setup = "values = [0.5] * 100"
implementations.whole.statement = "sum(values)"
implementations.half.statement = "sum(values[:50])"
implementations.crash.statement = "__import__('os').abort()"
implementations.lost = { statement = "1", python = "/no/such/python" }
implementations.c = { language = "c", setup = "", declarations = "int n;", statement = "n++;" }
"""


@pytest.fixture(scope="module")
def farm():
    with LocalFarm(2) as farm:
        yield farm


def test_compare_times_python_against_c_on_one_device(farm, bare_python, tmp_path):
    sides = [EXAMPLES / "softmax.py", EXAMPLES / "softmax_c.py", "--python-a", bare_python, "--max-pairs", 8]
    place = ["--tracker", farm.address, "--key", farm.key, "--log", tmp_path / "log.jsonl"]
    found = cli_json("compare", *sides, *place)
    assert found["a"]["checked"] and found["b"]["checked"] and "tunefarm" not in found["a"]["packages"]
    devices = [trial.result.device for trial in Log(tmp_path / "log.jsonl").trials()]
    assert len(devices) == 16 and devices[::2] == devices[1::2]
    until(lambda: farm.status().measured_per_minute >= 8)


def test_a_suites_failures_stay_with_their_cases(farm, write):
    place = ["--tracker", farm.address, "--key", farm.key, "--retries", 0]
    found = cli_json("suite", write("suite.toml", SUITE), *place)
    cases = {case["implementation"]: case for case in found["cases"]}
    assert [case["status"] for case in cases.values()] == ["ok", "ok", "signal", "invalid_config", "ok"]
    assert cases["half"]["relative_error"] == 0.5 and cases["c"]["peak_memory_bytes"] is not None
    assert "does not exist" in cases["lost"]["message"]


def test_a_sweep_and_a_mistake(farm, python_workload):
    workload = python_workload("np.ones((len(x), 1 << 17))")
    with RPCRunner(farm.key, farm.host, farm.port) as runner:
        with pytest.raises(InputError, match="Unknown size 'm'"):
            compare(workload, sizes={"m": 1}, runner=runner)
        small, large = scale(workload, values=[2, 8], runner=runner).points
    assert large.peak_memory_bytes - small.peak_memory_bytes == pytest.approx(6 << 20, rel=0.1)


def test_a_stock_server_times_compiled_kernels_and_refuses_the_rest(farm, python_workload, write):
    with stock_device(farm.port, "stock"), RPCRunner("stock", farm.host, farm.port) as runner:
        until(lambda: "stock" in farm.status().queues)
        found = compare(EXAMPLES / "softmax_c.py", max_pairs=8, runner=runner)
        assert found.a.checked and found.b.checked and len(found.pair_ratios) == 8
        with pytest.raises(SetupError, match="needs `tunefarm device`"):
            compare(python_workload("pass"), runner=runner)
        (case,) = suite(write("suite.toml", SUITE), only=["c"], runner=runner).cases
        assert "cannot read 'memory'" in case.message
