"""T4 results files, and Kernel Tuner caches whose objective is not time."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm import InputError, Log, MeasureErrorNo, MeasureResult
from tunefarm.records.convert import convert
from tunefarm.records.lines import Trial, WorkloadInfo


def result(block, time, invalidity="correct", **changes):
    return {
        "timestamp": "2026-01-02 03:04:05.000006+00:00",
        "configuration": {"block": block, "shared": True},
        "times": {"compilation": 200, "runtimes": [time, time] if invalidity == "correct" else []},
        "invalidity": invalidity,
        "correctness": 1,
        "measurements": [{"name": "time", "value": time, "unit": "ms"}, {"name": "energy", "value": 7}],
    } | changes


RESULTS = [result(8, 3.0), result(16, 2.0), result(32, "CompilationFailedConfig", "compile")]
DOCUMENT = {"results": RESULTS, "schema_version": "1.0.0", "metadata": {"timeunit": "miliseconds"}}


@pytest.fixture(scope="module")
def log_of(tmp_path_factory):
    def write(data):
        path = tmp_path_factory.mktemp("t4") / "results.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return Log(path)

    return write


def test_times_failures_and_other_measurements_are_read(log_of):
    log = log_of(DOCUMENT)
    assert (log.summary().format, log.summary().errors) == ("t4", {0: 2, 2: 1})
    best = log.best().trial
    assert (best.config, best.recipe) == ({"block": 16, "shared": 1}, {"metrics": {"energy": 7}})
    assert (best.result.seconds, best.result.costs, best.result.build_seconds) == (0.002, (0.002, 0.002), 0.2)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("# note\n\n" + text.replace("\n", "\n\n")).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_an_untidy_file_reads_like_a_clean_one(log_of, save):
    assert list(log_of(save(json.dumps(DOCUMENT, indent=2))).trials()) == list(log_of(DOCUMENT).trials())


@pytest.mark.parametrize(
    ("changes", "error_no"),
    [({"invalidity": "timeout"}, 7), ({"invalidity": "constraints"}, 1), ({"correctness": 0}, 5)],
)
def test_a_failure_with_a_time_is_a_failure(log_of, changes, error_no):
    (trial,) = log_of({"results": [result(8, 1.0) | changes]}).trials()
    assert (trial.result.error_no, trial.result.seconds) == (error_no, None)


def test_the_unit_comes_from_the_metadata_where_a_measurement_has_none(log_of):
    entry = result(8, 5, measurements=[{"name": "time", "value": 5, "unit": ""}])
    assert log_of(
        {"metadata": {"timeunit": "microseconds"}, "results": [entry]}
    ).best().seconds == pytest.approx(5e-6)
    with pytest.raises(InputError, match=r"T4 .* 'ticks'"):
        log_of({"metadata": {"timeunit": "ticks"}, "results": [entry]}).best()


def test_a_damaged_result_costs_only_itself(log_of):
    summary = log_of(json.dumps(DOCUMENT).replace('"block": 8', '"block" 8').encode()).summary()
    assert (summary.records, summary.skipped) == (2, 1)


@given(st.integers(1, len(json.dumps(DOCUMENT))))
def test_a_cut_file_gives_its_whole_results_or_a_clear_error(log_of, length):
    try:
        blocks = [trial.config["block"] for trial in log_of(json.dumps(DOCUMENT).encode()[:length]).trials()]
    except InputError as error:
        assert "results.json" in str(error)
    else:
        assert blocks == [8, 16, 32][: len(blocks)]


def test_a_cache_of_scores_is_read_and_no_score_becomes_a_time(log_of, caplog):
    cache = {"1": {"a": 1, "score": 0.5}, "2": {"a": 2, "score": "RuntimeFailedConfig"}}
    header = {"kernel_name": "k", "tune_params_keys": ["a"], "objective": "score"}
    log = log_of(header | {"cache": cache})
    scored, failed = (trial.result for trial in log.trials())
    assert (scored.ok, scored.seconds, scored.meters, failed.error_no) == (True, None, {"score": (0.5,)}, 4)
    assert log.best() is None and "score and no time" in caplog.text


def test_a_written_file_reads_back_unchanged(tmp_path):
    results = [
        MeasureResult(error_no=number, error_msg="why", stage="run", cause="crash", timestamp=1e9)
        for number in MeasureErrorNo
    ][1:]
    results += [
        MeasureResult(
            costs=(0.1, 0.3), seconds=1 / 7, interval=(0.1, 0.2), metrics={"size": 9}, timestamp=2.5
        ),
        MeasureResult(
            costs=(2.0,), seconds=2.0, lower_bound=True, build_seconds=0.5, all_cost=3.0, timestamp=0
        ),
    ]
    with Log(tmp_path / "ours.jsonl") as log:
        for key in "ab":
            log.write(WorkloadInfo(key=key, name=key, kind="c", target={"kind": "c"}, sizes={"n": 4}))
            for number, result in enumerate(results):
                log.write(
                    Trial(id=f"{key}{number}", workload=key, config={"x": number, "t": [2, 4]}, result=result)
                )
    with pytest.raises(InputError, match="Choose one with --workload"):
        convert(log, tmp_path / "both.json", "t4")
    convert(log, tmp_path / "b.t4.json.gz", workload="b")
    written = Log(tmp_path / "b.t4.json.gz", strict=True)
    assert [(each.config, each.result) for each in written.trials()] == [
        (each.config, each.result) for each in log.trials("b")
    ]
    assert [(each.name, each.sizes) for each in written.workloads()] == [("b", {"n": 4})]
