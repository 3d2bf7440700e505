import base64
import gzip
import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT
from tunefarm.records import codec, source
from tunefarm.records.foreign.auto_scheduler import knobs_of
from tunefarm.records.log import Log
from tunefarm.support.errors import InputError

PUBLIC = ROOT.parent / "shared" / "logs"
FOREIGN = ["autotvm_01", "autotvm_02", "auto_scheduler", "metaschedule", "kernel_tuner"]
UNTIDY = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "comments": lambda text: ("# note\n\n" + text.replace("\n", "\n  \n# note\n")).encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
    "torn": lambda text: (text + text.splitlines()[-1][:30]).encode(),
    "zeros-after-a-power-cut": lambda text: text.encode() + bytes(100),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-cut": lambda text: gzip.compress(text.encode())[:-4],
}


@pytest.fixture(scope="module")
def texts(foreign):
    return foreign | {"ours": (ROOT / "tests/python/samples/log-v1.jsonl").read_text()}


@pytest.fixture(scope="module")
def log_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "some.txt"

    def make(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Log(path, **options)

    return make


@pytest.mark.parametrize(
    ("name", "error_no", "config"),
    [
        ("autotvm_01", 4, {"tile": [-1, 4], "ann.0": "unroll", "ann.1": "vec", "fast": 1}),
        ("autotvm_02", 4, {"tile": [-1, 4], "ann.0": "unroll", "ann.1": "vec", "fast": 1}),
        ("auto_scheduler", 4, {"s2.split0": [16, 4]}),
        ("metaschedule", 8, {"C.tile1": [8, 2], "C.unroll_explicit": 64}),
        ("kernel_tuner", 4, {"x": 2}),
    ],
)
def test_each_format_reads_as_our_lines(texts, log_of, name, error_no, config):
    log = log_of(texts[name], strict=True)
    summary, best = log.summary(), log.best()
    assert name.startswith(summary.format)
    assert summary.errors == {0: 2, error_no: 1}
    assert (best.seconds, best.trial.result.costs) == (0.002, (0.001, 0.003))
    assert {knob: value for knob, value in best.trial.config.items() if knob != "sketch"} == config
    assert best.line == len(texts[name].splitlines())
    failure = log.failures()[0].example.result
    assert (failure.costs, failure.seconds) == ((), None)


@pytest.mark.parametrize("change", UNTIDY)
@pytest.mark.parametrize("name", [*FOREIGN, "ours"])
def test_untidy_files_read_like_clean_ones(texts, log_of, name, change):
    clean = log_of(texts[name])
    expected = list(clean.lines()), clean.summary()
    untidy = log_of(UNTIDY[change](texts[name]), strict=True)
    assert (list(untidy.lines()), untidy.summary()) == expected
    assert Log(untidy.path).summary() == expected[1]


@pytest.mark.parametrize("name", [*FOREIGN, "ours"])
def test_chunk_boundaries_change_nothing(texts, log_of, name, monkeypatch):
    log = log_of(UNTIDY["powershell"](texts[name]))
    expected = list(log.numbered_lines())
    monkeypatch.setattr(source, "CHUNK_BYTES", 7)
    monkeypatch.setattr("tunefarm.records.reader._SNIFFED_BYTES", 50)
    assert list(log.numbered_lines()) == expected


@pytest.mark.parametrize("name", [*FOREIGN, "ours"])
def test_a_damaged_line_is_reported_with_its_place(texts, log_of, name, caplog):
    lines = texts[name].splitlines()
    count = log_of(texts[name]).summary().records
    number = len(lines) - (3 if name == "ours" else 1)
    lines[number - 1] = lines[number - 1][:25]
    summary = log_of("\n".join(lines)).summary()
    assert (summary.records, summary.skipped) == (count - 1, 1)
    assert f"some.txt:{number}: skipped" in caplog.text
    with pytest.raises(InputError, match=f"some.txt:{number}: "):
        log_of("\n".join(lines), strict=True).summary()


@pytest.mark.parametrize("join", [str.encode, UNTIDY["bom"], UNTIDY["gzip"], UNTIDY["no-final-newline"]])
def test_joined_logs_count_every_record_under_its_own_id(texts, log_of, join):
    names = ["autotvm_01", "autotvm_01", "auto_scheduler", "ours", "autotvm_02"]
    log = log_of(b"".join(join(texts[name]) for name in names), strict=True)
    assert log.summary().format == "autotvm+auto_scheduler+tunefarm"
    assert len({trial.id for trial in log.trials()}) == 18


def test_joined_caches_and_databases_keep_their_workloads(texts, log_of):
    for name, old, new in [("kernel_tuner", "add", "mul"), ("metaschedule", "123", "456")]:
        summary = log_of(texts[name] + texts[name].replace(old, new), strict=True).summary()
        assert [workload.records for workload in summary.workloads] == [3, 3]


def test_a_database_opens_by_its_folder_or_either_file(texts, tmp_path):
    workload, records = texts["metaschedule"].split("\n", 1)
    files = [tmp_path / "database_workload.json", tmp_path / "database_tuning_record.json"]
    files[0].write_text(f'["9", "cut\n{workload}\n')  # A damaged line keeps its position.
    with pytest.raises(InputError, match="no records were found"):
        Log(files[0]).summary()
    files[1].write_text(re.sub(r"(?m)^\[0,", "[1,", records))
    for path in (tmp_path, *files):
        assert Log(path).best().workload.module == tuple(json.loads(workload))
        assert Log(path).summary().skipped == 1


@pytest.mark.parametrize("costs", ["[1e9]", "[0.1, 1e10]", "[]", "[NaN]", "[-1]", "[Infinity]"])
def test_a_sentinel_never_becomes_a_time(texts, log_of, costs):
    summary = log_of(texts["autotvm_02"].replace("[0.001, 0.003]", costs)).summary()
    assert (summary.errors, summary.workloads[0].best_seconds) == ({0: 1, 4: 1, 8: 1}, 0.005)


def test_kernel_tuner_failures_and_repeated_keys(texts, log_of):
    times = [
        '"InvalidConfig"',
        '"CompilationFailedConfig"',
        "1e20",
        '0.1, "__error__": "RuntimeFailedConfig"',
    ]
    entries = "".join(f'"{x}": {{"x": {x}, "time": {time}}},' for x, time in enumerate(times, 3))
    summary = log_of(texts["kernel_tuner"] + entries + '"0": {"x": 0, "time": 1}}}', strict=True).summary()
    assert (summary.errors, summary.workloads[0].best_seconds) == ({0: 2, 1: 1, 2: 1, 4: 2, 8: 1}, 0.001)


def test_a_decision_keeps_its_name_when_stages_shift():
    plain = knobs_of([["SP", 2, 0, 60, [2, 4], 1], ["PR", 2, 0, "auto_unroll_max_step$16"], ["AN", 2, 2, 2]])
    cached = knobs_of(
        [
            *(["CHW", 2, "local"], ["CHR", 0, "shared", [2]], ["SP", 3, 0, 60, [2, 4], 1]),
            *(["PR", 3, 0, "auto_unroll_max_step$16"], ["AN", 3, 2, 2], ["CA", 1, 3, 0]),
        ]
    )
    assert plain.pop("sketch") != cached["sketch"]
    assert plain == {"s2.split0": [8, 2, 4], "s2.auto_unroll_max_step": 16, "s2.vectorize": 3}
    assert plain.items() <= cached.items()
    assert cached["s0.shared.compute_at"] == "s2"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"# only this\n", "it is empty"),
        (b"a,b\n1,2\n" * 5000, "not a tuning log"),
        (b'{"name": "x"}\n', "not a tuning log"),
        (b"[" * 100_000 + b"\n", "nested deeper"),
        (b'{"type":"trial","x":' + b"[" * 100_000 + b"\n", "nested deeper"),
        (b'{"cache": 5}', "header is incomplete"),
        (
            b'{"kernel_name": "k", "tune_params_keys": [], "cache": {"1": {"time": "0.5"}}}',
            "neither a number",
        ),
        (pickle.dumps([1]), "pickled"),
        (b"llvm\t" + base64.b64encode(pickle.dumps([1])) + b"\tgAQ=\tgAQ=\t0.2\n", "pickled"),
        (b"PK\x03\x04", "zip"),
        (b"\x1f\x8bnonsense at length", "corrupt gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_log_is_an_error(log_of, content, reason):
    for read in (Log.summary, Log.best):
        with pytest.raises(InputError, match=reason):
            read(log_of(content))


def test_an_endless_line_is_refused():
    with pytest.raises(InputError, match="longer than the limit"):
        Log("/dev/zero").summary()


def read_whole_or_refuse(log):
    try:
        lines, summary = list(log.lines()), log.summary()
        log.winners(), log.failures()
    except InputError:
        return
    for line in lines:
        codec.encode(line)
    assert summary.records == sum(summary.errors.values())
    if "tunefarm" not in summary.format:
        assert all(0 < (workload.best_seconds or 1) < 1e9 for workload in summary.workloads)


@pytest.mark.parametrize("name", [*FOREIGN, "ours"])
@given(place=st.randoms(), noise=st.binary(max_size=8))
def test_any_bytes_are_read_or_refused(texts, log_of, name, place, noise):
    data = texts[name].encode()
    start = place.randrange(len(data))
    read_whole_or_refuse(log_of(data[:start] + noise + data[start + place.randrange(20) :]))


@pytest.mark.parametrize("name", [*FOREIGN, "ours"])
@pytest.mark.parametrize(
    "value", ["null", "-1", "0", "[]", "{}", '""', '"{"', "[[0]]", "true", "NaN", "9" * 400, r'"\ud800"']
)
def test_any_value_in_any_place_is_read_or_refused(texts, log_of, name, value):
    head, _, last = texts[name].rstrip().rpartition("\n")
    if name == "ours":
        head, last = texts[name], texts[name].splitlines()[3]
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[-0-9.e]+|\[[^\[\]]*\]', last):
        read_whole_or_refuse(log_of(f"{head}\n{last[: token.start()]}{value}{last[token.end() :]}\n"))


def published_facts():
    readme = PUBLIC / "README.md"
    if not readme.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="the public sample logs are not here"))]
    rows = readme.read_text().partition("## Expected facts")[2].splitlines()
    cells = [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in rows if row.startswith("| `")]
    return [pytest.param(row, id=row[0]) for row in cells]


@pytest.mark.parametrize("facts", published_facts())
def test_public_logs_give_their_published_figures(facts):
    name, records, errors, workloads, named, cost, where = facts
    log = Log(PUBLIC / name, strict=True)
    summary = log.summary()
    numbers = {"ok": 0, "failed": 8, "CompilationFailedConfig": 2}
    counts = {int(numbers.get(key, key)): int(count) for key, count in re.findall(r"(\w+): (\d+)", errors)}
    assert (summary.records, summary.errors, len(summary.workloads)) == (int(records), counts, int(workloads))
    assert len({trial.id for trial in log.trials()}) == summary.records
    if cost == "none":
        assert log.best() is None
        return
    seconds = float(cost.split()[0]) / (1000 if cost.endswith("ms") else 1)
    size = int(named.rpartition("(")[2].rstrip(")"))
    (key,) = (
        each.key
        for each in summary.workloads
        if each.records == size and each.best_seconds == pytest.approx(seconds, rel=1e-8, abs=0)
    )
    best = log.best(key)
    assert where in (f"line {best.line}", f"key `{best.trial.recipe.get('key')}")
