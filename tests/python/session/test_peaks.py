import msgspec
import pytest

from rig import EXAMPLES
from tunefarm import Log, tune
from tunefarm.records.lines import Peaks, WorkloadInfo
from tunefarm.records.roofline import bound_of, can_be_bounded
from tunefarm.report.html import write_report
from tunefarm.report.tuning import tuning_json, tuning_text
from tunefarm.session import peaks

PEAKS = Peaks({"float32": 100.0, "int8": 400.0}, [(16, 80.0), (64, 40.0), (256, 10.0)])


def workload(flops, *arguments, **more):
    return WorkloadInfo(
        key="k", name="k", kind="c", target={}, flops=flops, arguments=list(arguments), peaks=PEAKS, **more
    )


@pytest.mark.parametrize(
    ("info", "seconds", "limit"),
    [
        (workload(1000, ("float32", [20])), 10, "arithmetic"),
        (workload(1000, ("uint8", [20]), ("float32", [2])), 2.5, "arithmetic"),
        (workload(1, ("float32", [2])), 0.1, "memory"),
        (workload(1, ("float32", [20]), ("int64", [])), 2, "memory"),
        (workload(1, ("float32", [20]), cold=True), 8, "memory"),
        (workload(1, ("bfloat16", [10, 100])), 200, "memory"),
    ],
)
def test_the_bound_is_the_slower_of_arithmetic_and_memory(info, seconds, limit):
    bound = bound_of(info, 4 * seconds)
    assert (bound.seconds, bound.limited_by, bound.share) == (seconds, limit, 0.25)


def test_no_bound_is_guessed():
    for info in (workload(None, ("float32", [8])), workload(8, ("int32", [8]), ("float32", []))):
        assert not can_be_bounded(info) and bound_of(info) is None


def test_peaks_are_measured_once_and_reach_the_summary_the_log_and_the_report(tmp_path, monkeypatch):
    measured, real = [], peaks._measured
    monkeypatch.setattr(peaks, "_measured", lambda *given: measured.append(real(*given)) or measured[-1])
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path))
    for name in "aba":  # Measured, cached, and resumed.
        result = tune(EXAMPLES / "matmul_c.py", trials=1, sizes={"n": 32}, log=tmp_path / name)
    (found,) = measured
    assert min(found.flops_per_second.values()) > 0 and min(dict(found.bytes_per_second).values()) > 0
    assert 0 < tuning_json(result)["roofline"].share < 1 and "Roofline: " in tuning_text(result)
    assert [info.peaks for name in "ab" for info in Log(tmp_path / name).workloads()] == [found] * 2
    write_report(Log(tmp_path / "a"), tmp_path / "a.html")
    assert "operations per byte" in (tmp_path / "a.html").read_text()

    (cached,) = tmp_path.glob("peaks-*.json")
    cached.write_bytes(msgspec.json.encode(PEAKS))  # As if from a device that was very busy.
    assert tune(EXAMPLES / "matmul_c.py", trials=1, sizes={"n": 32}).roofline.share < 1
