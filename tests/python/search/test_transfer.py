"""Learning from other columns, and the store that keeps them between runs."""

import math
import os
import random
import shutil
import subprocess
import sys
import time

import msgspec
import pytest

from support import ROOT, cli_json, run_cli
from tunefarm import CostModel, Log, MeasureResult, Space, tune
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.objective import Objective
from tunefarm.search.experience import Sample
from tunefarm.search.features import Encoded
from tunefarm.search.guided import GuidedSearch
from tunefarm.search.store import Store
from tunefarm.search.transfer import Column, History

SPACE = Space(dict.fromkeys("abc", tuple(2**power for power in range(10))))
BEST = dict.fromkeys("abc", 8)


def info(key, name="kernel"):
    return WorkloadInfo(key=key, name=name, kind="c", target={"kind": "c"})


def bowl(config, bottom=3):
    return 1 + sum((math.log2(value) - bottom) ** 2 for value in config.values()) / 4


def column(key, seconds=bowl, configs=SPACE, name="kernel"):
    samples = [Sample(config=each, seconds=seconds(each)) for each in configs]
    return Column(info(key, name), samples, len(samples))


def search_with(history, key="own"):
    model = CostModel()
    history.add(model.learn_from(history, info(key), SPACE))
    return GuidedSearch(SPACE, model, 0), model


def measured(search, count):
    tried = []
    for _ in range(count // 4):
        for config in search.ask(4):
            search.tell(config, MeasureResult(seconds=bowl(config)))
            tried.append(config)
    return tried


def history_of(*columns):
    history = History()
    history.add(*columns)
    return history


def test_a_misleading_source_fades():
    search, model = search_with(history_of(column("wrong", lambda each: bowl(each, 8)), column("right")))
    assert BEST in measured(search, 16)
    weights, _ = model.weights(Encoded([each.config for each in model.samples]))
    assert weights[0] < 0.05 and weights[1] > 0.95


def test_a_misleading_source_alone_does_not_keep_the_search_from_the_best():
    assert BEST in measured(search_with(history_of(column("wrong", lambda each: bowl(each, 8))))[0], 48)


@pytest.mark.parametrize(
    "other", [column("noise", lambda _: 1 + random.Random(str(_)).random()), column("k", name="other")]
)
def test_noise_and_other_kernels_change_nothing(other):
    assert measured(search_with(history_of(other))[0], 16) == measured(search_with(History())[0], 16)


def test_a_column_learns_from_one_that_is_measured_beside_it():
    history = History()
    (early, _), (late, _) = search_with(history, "early"), search_with(history, "late")
    assert BEST not in measured(late, 4)
    assert BEST in measured(early, 48)
    assert BEST in measured(late, 4)


def test_a_source_need_not_have_the_metric_of_a_limit():
    assert history_of(column("k")).related(info("own"), {"a"}, Objective.parse(None, ["error<=1"]))


def test_only_the_spaces_own_values_are_ever_suggested():
    planted = {"a": '1; system("true")', "b": 3, "c": [1], "extra": 1}
    hostile = Column(info("own"), [Sample(config=planted, seconds=1e-9)], 1, winner=planted)
    assert all(each in SPACE for each in measured(search_with(history_of(hostile))[0], 12))


def test_a_second_run_starts_from_the_firsts_winner(tmp_path):
    (tmp_path / "k.c").write_text(
        "void run(const float *x, float *y) {"
        " for (volatile int i = 0; i < (SLOW != 5) * 200000; i++);"
        " for (int i = 0; i < 64; i++) y[i] = 2 * x[i]; }"
    )
    (tmp_path / "k.py").write_text(
        "from tunefarm import CKernel, Space, Workload\n"
        "workload = Workload('k', CKernel('k.c'), Space({'SLOW': range(8)}),"
        " lambda rng: [rng.random(64, 'float32'), rng.random(64, 'float32')], reference=lambda x, y: [2 * x])"
    )
    store = tmp_path / "store"
    assert tune(tmp_path / "k.py", store=store).best.config == {"SLOW": 5}
    tune(tmp_path / "k.py", store=store, trials=2, seed=1, log=tmp_path / "second.jsonl")
    assert sorted(each.config["SLOW"] for each in Log(tmp_path / "second.jsonl").trials()) == [0, 5]
    assert not any(
        word in path.read_text() for path in store.iterdir() for word in ("volatile", str(tmp_path))
    )

    (store / "notes.json").write_text("mine")
    assert "1 workload" in run_cli("store", "--store", store).stdout
    assert cli_json("store", "--store", store, "--clear")["workloads"] == []
    assert os.listdir(store) == ["notes.json"]


WRITER = """
import os, pathlib, signal, sys
from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.objective import Objective
from tunefarm.search.experience import Sample
from tunefarm.search.store import Store
from tunefarm.search.transfer import Column

store, writer = Store(pathlib.Path(sys.argv[1])), sys.argv[2]
for number in range(20):
    if (writer, number) == ("0", 10):  # Its draft is on the disk, and has no name yet.
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    info = WorkloadInfo(key=f"{writer} {number}", name="kernel", kind="c", target={"kind": "c"})
    store.write(Column(info, [Sample(config={"a": a}, seconds=1.0) for a in range(50)], 50))
"""


def test_four_writers_lose_nothing_though_one_is_killed(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(each)]) for each in range(4)]
    assert [each.wait() for each in writers] == [-9, 0, 0, 0]
    contents = Store(tmp_path).contents()
    assert (len(contents.workloads), contents.unreadable) == (70, 0)
    (draft,) = tmp_path.glob(".*")
    os.utime(draft, (0, 0))
    Store(tmp_path).write(column("later"))
    assert not draft.exists()


def test_the_oldest_results_go_beyond_the_limit(tmp_path):
    store = Store(tmp_path)
    store.set_limit(50_000)
    for number in range(6):
        store.write(column(str(number)))
        time.sleep(0.02)
    contents = Store(tmp_path).contents()
    assert contents.size_bytes <= contents.limit_bytes == 50_000
    assert [each.key for each, _ in contents.workloads] == ["5", "4"]


def test_damaged_files_and_a_store_that_cannot_be_written_stop_nothing(tmp_path, caplog):
    store = Store(tmp_path)
    for key in "abc":
        store.write(column(key))
    cut, later, _ = sorted(tmp_path.iterdir())
    cut.write_bytes(cut.read_bytes()[:99])
    later.write_bytes(msgspec.json.encode(msgspec.json.decode(later.read_bytes()) | {"tunefarm_store": 2}))
    assert (len(Store(tmp_path).columns_like(info("own"))), store.contents().unreadable) == (1, 2)
    Store(cut / "below a file").write(column("d"))
    assert "not in the store" in caplog.text


def test_the_version_1_sample_opens(tmp_path):
    Store(tmp_path).write(column("own"))
    shutil.copy(ROOT / "tests/python/samples/store-v1.json", next(tmp_path.iterdir()))
    (stored,) = Store(tmp_path).columns_like(info("own"))
    assert (stored.info.name, stored.trials, len(stored.samples)) == ("stencil", 12, 12)
    assert stored.winner == {"GROUP": 128, "TILE": 1}
