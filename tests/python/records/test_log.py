import gzip
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support import ROOT
from tunefarm.records.lines import Confirmation, FarmFault, Finalist, Run, Trial, WorkloadInfo, trial_id
from tunefarm.records.log import Log
from tunefarm.records.results import BuildResult, MeasureResult
from tunefarm.records.status import MeasureErrorNo
from tunefarm.support.errors import InputError

SAMPLE = ROOT / "tests/python/samples/log-v1.jsonl"
INFO = WorkloadInfo(key="k", name="add", kind="c", target={"kind": "llvm"})
WRITER = """
import resource, signal, sys
from types import SimpleNamespace
from tunefarm.support.errors import TunefarmError
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.log import Log
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import MeasureErrorNo
if len(sys.argv) > 2:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
info = WorkloadInfo(key="k", name="add", kind="c", target={"kind": "llvm"})
log, written = Log(sys.argv[1]), 0
sys.stdin.read()
try:
    for n in range(300):
        written += log.append(SimpleNamespace(info=info, config={"n": n}), MeasureResult(costs=(1.0,)))
except TunefarmError as error:
    print(error, file=sys.stderr)
print(written)
"""


def add(log, n, info=INFO, **result):
    return log.append(SimpleNamespace(info=info, config={"n": n}), MeasureResult(**result or {"costs": (n,)}))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


def test_the_version_1_sample_reads():
    log = Log(SAMPLE, strict=True)
    summary = log.summary()
    assert (summary.records, summary.errors, summary.farm_faults) == (6, {0: 4, 2: 1, 7: 1}, 1)
    assert summary.workloads[0].best_seconds == 0.0021
    ranked = [(best.trial.config["TILE"], best.confirmed, best.tied) for best in log.top(9)]
    assert ranked == [(16, True, False), (8, True, True), (4, False, False)]  # Never the lower bound.
    assert (log.best().seconds, log.best().line) == (0.0021, 5)
    assert [group.cause for group in log.failures()] == ["compile_error", "timeout"]


def test_only_writing_creates_the_file(tmp_path):
    path = tmp_path / "new/folder/log.jsonl"
    with Log(path) as log:
        assert log.new_lines() == []
        with pytest.raises(InputError, match="No such file"):
            log.best()
        assert not path.parent.exists()
        log.open_for_writing()
        assert log.best() is None


def test_append_stores_plain_values_once(path):
    log = Log(path)
    candidate = SimpleNamespace(info=INFO, config={"tile": (np.int64(2), 4), "scale": np.float32(0.5)})
    result = MeasureResult(costs=(np.float64(1), 3.0), output="bad \udcff byte")
    assert log.append(candidate, result, build=BuildResult(recipe={"flags": ["-O2"]}), predicted=0.5)
    assert not log.append(candidate, result)
    assert not Log(path).append(candidate, result)
    (trial,) = log.trials("add", "llvm")
    assert trial.config == {"tile": [2, 4], "scale": 0.5}
    assert trial.id == trial_id("k", trial.config)
    assert (trial.result.seconds, trial.recipe, trial.predicted) == (2, {"flags": ["-O2"]}, 0.5)


@pytest.mark.parametrize("result", [{"costs": (float("nan"),)}, {"meters": {"x": (object(),)}}])
def test_what_could_not_be_read_back_is_refused(path, result):
    log = Log(path)
    with pytest.raises(InputError, match="numbers"):
        add(log, 1, **result)
    assert Log(path, strict=True).summary().records == 0


def test_a_farm_fault_is_no_trial(path):
    log = Log(path)
    add(log, 1, error_no=MeasureErrorNo.UNKNOWN_ERROR, stage="farm", error_msg="gone")
    assert add(log, 1)
    assert [type(line) for line in log.lines()] == [WorkloadInfo, FarmFault, Trial]


def test_new_lines_gives_each_line_of_other_writers_once(path):
    mine, theirs = Log(path), Log(path)
    add(theirs, 1)
    assert [type(line) for line in mine.new_lines()] == [WorkloadInfo, Trial]
    for n, log in enumerate([theirs, mine, theirs, mine, theirs], 2):
        add(log, n)
    assert [line.config["n"] for line in mine.new_lines()] == [2, 4, 6]
    assert mine.new_lines() == []


def test_a_log_cut_at_any_byte_resumes_with_every_whole_record(path):
    log = Log(path)
    add(log, 1), add(log, 2)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        log = Log(path, strict=True)
        kept = whole[: size + 1].count(b"\n")
        assert len(log.new_lines()) == kept
        assert add(log, 1) + add(log, 2) == min(2, 3 - kept)
        assert [trial.config["n"] for trial in log.trials("add")] == [1, 2]


def test_two_processes_record_each_candidate_once(path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", WRITER, path]
    with subprocess.Popen(command, **options) as first, subprocess.Popen(command, **options) as second:
        first.stdin.close(), second.stdin.close()
        assert int(first.stdout.read()) + int(second.stdout.read()) == 300
    assert len(list(Log(path, strict=True).lines())) == 301


def test_a_full_disk_leaves_only_whole_records(path):
    done = subprocess.run([sys.executable, "-c", WRITER, path, "2000"], capture_output=True, input=b"")
    assert b"No whole record was lost" in done.stderr
    assert path.read_bytes().endswith(b"}\n")
    assert 0 < int(done.stdout) == Log(path, strict=True).summary().records


def test_a_deleted_log_is_begun_again_with_its_workload(path):
    log = Log(path)
    add(log, 1)
    path.unlink()
    add(log, 2)
    assert log.best("add").seconds == 2


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b'{"i": [], "r": []}\n',
        b'{"type":"FeatureCollection","features":[]}',
        gzip.compress(SAMPLE.read_bytes(), mtime=0),
        SAMPLE.read_text().encode("utf-16"),
        b'{"type":"novel","tunefarm":4}\n',
    ],
    ids=["text", "foreign", "look-alike", "gzip", "utf-16", "newer"],
)
def test_a_file_that_cannot_be_added_to_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"convert|Upgrade"):
        Log(path).open_for_writing()
    assert path.read_bytes() == content


def test_an_unwritable_place_is_named(path):
    path.write_text("")
    for place in (path / "log.jsonl", path.parent, "/dev/null", "-"):
        with pytest.raises(InputError, match="Name a file"):
            Log(place).open_for_writing()


def test_an_edited_log_can_be_added_to(path):
    path.write_bytes(b"\xef\xbb\xbf# mine\r\n" + SAMPLE.read_bytes().replace(b"\n", b"\r\n").rstrip())
    log = Log(path, strict=True)
    assert not log.write(next(log.trials()))
    assert log.write(Run(id="r2", command="tune"))
    assert len(list(log.lines())) == 11


@pytest.mark.parametrize("read", [Log.summary, Log.best, Log.new_lines])
def test_newer_lines_are_refused_and_unknown_keys_ignored(path, read):
    path.write_text(SAMPLE.read_text().replace('"tunefarm":1,', '"tunefarm":1,"later":[1],'))
    assert read(Log(path, strict=True)) == read(Log(SAMPLE))
    path.write_text(SAMPLE.read_text().replace('"trial","tunefarm":1', '"trial","tunefarm":4'))
    with pytest.raises(InputError, match="Upgrade tunefarm"):
        read(Log(path))


def test_lookups_match_the_target_and_the_latest_confirmation(path):
    log = Log(path)
    gpu = WorkloadInfo(key="g", name="add", kind="c", target={"kind": "cuda", "arch": "sm_80"})
    add(log, 1), add(log, 5, gpu), add(log, 6, gpu)
    with pytest.raises(InputError, match=r"(?s)2 workloads.*llvm.*cuda -arch=sm_80"):
        log.best("add")
    assert log.best(target="cuda -arch=sm_80").seconds == log.best("g").seconds == 5
    assert log.best(target={"kind": "cuda", "arch": "sm_90"}) is None
    finalists = []
    for n in (5, 6):
        finalists.insert(0, Finalist(trial=trial_id("g", {"n": n}), seconds=n + 1, interval=(n, n + 2)))
        log.write(Confirmation(workload="g", finalists=finalists))
    assert log.confirmation("g").finalists[0].seconds == log.best("g").seconds == 7
    assert log.confirmation("k") is None


def test_a_c_header_is_not_taken_for_a_log_of_comments(path):
    path.write_text(header := "#pragma once\n#define TILE 8\n")
    with pytest.raises(InputError, match="not a tunefarm log"):
        add(Log(path), 1)
    assert path.read_text() == header
    path.write_text("#first try\n")
    assert add(Log(path), 1)
