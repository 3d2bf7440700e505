"""A range of sizes, from tuning to one library."""

import ctypes
import itertools
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig import write
from support import cli_json, run_cli
from tunefarm import InputError, Log, PythonKernel, Space, Workload, export, load_best, tune
from tunefarm.kernels.ranges import Ranges
from tunefarm.records.dispatch import CLOSE_RATIO, Rule, fewest_close, losses, partition
from tunefarm.report.html import write_report
from tunefarm.session.extents import formula

# KERNEL 0 is slow, 1 is quick when n is small and 2 when it is large. 3 and 4 are quickest, and wrong at some
# n.
SOURCE = """
    void run(const float *x, float *y, int n) {
      int wait[] = {30000, n < 20 ? 3000 : 15000, n < 20 ? 15000 : 3000, 0, 0};
      for (volatile int i = 0; i < wait[KERNEL]; i++) {}
      int end = KERNEL == 3 ? n / 8 * 8 : KERNEL == 4 && (n == 2 || n == 38 || n == 12) ? n - 1 : n;
      for (int i = 0; i < end; i++) y[i] = x[i] + x[i + 1];
    }"""
WORKLOAD = """
    import numpy as np
    from tunefarm import CKernel, Space, Workload
    def inputs(rng, n=64):
        return [rng.random(n + 1, "float32"), np.empty(n, "float32"), np.int32(%s)]
    workload = Workload("w", CKernel("k.c"), Space({"KERNEL": %s}), inputs, %s)"""
REFERENCE = "reference=lambda x, y, n: [x[:-1] + x[1:]]"


def files(folder, kernels, options=REFERENCE, size="n"):
    write(folder / "k.c", SOURCE)
    return write(folder / "w.py", WORKLOAD % (size, kernels, options))


def test_a_c_kernel_serves_only_where_it_is_right_and_the_run_resumes(tmp_path):
    files(tmp_path, [0, 1, 2, 3])
    found = cli_json("tune", "w.py", "--size", "n=1..48", cwd=tmp_path)
    assert [each["config"]["KERNEL"] for each in found["serving"]] == [1, 2] and found["best"]["checked"]
    assert found["sizes"] == {"n": "1..48"}
    log = tmp_path / "w.jsonl"
    before = log.read_text()
    assert "2 kernels for the range" in run_cli("tune", "w.py", "--size", "n=1..48", cwd=tmp_path).stdout
    assert log.read_text() == before

    kernel = load_best(log)
    for n in range(1, 49):
        kernel(x := np.arange(n + 1, dtype="float32"), y := np.zeros(n, "float32"), n)
        np.testing.assert_array_equal(y, x[:-1] + x[1:])
    with pytest.raises(InputError, match=r"n=1\.\.48"):
        kernel(np.zeros(50, "float32"), np.zeros(49, "float32"), 49)
    with pytest.raises(InputError, match="Argument"):
        kernel(np.zeros(9, "float32"), np.zeros(8, "float32"), 9)

    assert export(log, tmp_path / "pairs.so").checked
    assert "int pairs_run(int64_t n, const float *" in (tmp_path / "pairs.h").read_text()
    run, x, y = ctypes.CDLL(tmp_path / "pairs.so").pairs_run, np.ones(6, "float32"), np.zeros(5, "float32")
    assert run(ctypes.c_int64(5), x.ctypes, y.ctypes, 5) == 0 and (y == 2).all()
    export(log, tmp_path / "knobs.h")
    write(
        tmp_path / "use.c",
        '#include "knobs.h"\nint main(void) { return KERNEL_FOR(1) * 10 + KERNEL_FOR(48); }',
    )
    subprocess.run(["cc", "use.c"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 12
    write_report(Log(log), tmp_path / "r.html")
    assert "Time against size" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("options", [REFERENCE, "outputs=[1]"])
def test_a_kernel_that_is_wrong_at_a_size_that_was_never_timed_does_not_serve_it(tmp_path, options):
    result = tune(files(tmp_path, [0, 4], options), sizes={"n": range(9, 14)})
    assert [(each.config, each.sizes) for each in result.serving] == [({"KERNEL": 0}, "n=9..13")]


def test_with_no_kernel_for_some_size_there_is_no_winner(tmp_path):
    result = tune(files(tmp_path, [4]), sizes={"n": range(9, 14)}, log=tmp_path / "log")
    assert result.best is None and "n=12" in result.diagnosis and Log(tmp_path / "log").best() is None


def test_code_for_one_size_names_the_list_form(tmp_path):
    with pytest.raises(InputError, match=r"fixed to one size.*n=9,13"):
        tune(files(tmp_path, [0], size="4"), sizes={"n": range(9, 14)})


def test_a_python_kernel_over_two_ranges(tmp_path):
    def inputs(rng, rows=4, columns=4):
        return [rng.random((rows, 2 * columns))]

    workload = Workload(
        "w", PythonKernel(lambda k: np.sqrt), Space({"k": [0]}), inputs, reference=lambda x: [x**0.5]
    )
    assert tune(
        workload, sizes={"rows": range(1, 4), "columns": range(2, 5)}, log=tmp_path / "log"
    ).best.checked
    kernel = load_best(tmp_path / "log")
    assert (kernel(np.full((3, 4), 9.0)) == 3).all()
    with pytest.raises(InputError, match="rows"):
        kernel(np.ones((4, 4)))


def test_a_built_in_serves_every_size(tmp_path):
    result = tune("matmul", sizes={"n": range(1, 9), "k": 5}, trials=2, log=tmp_path / "log")
    assert result.best.checked
    kernel, rng = load_best(tmp_path / "log"), np.random.default_rng(0)
    for n in range(1, 9):
        a, b = rng.random((n, 5), "float32"), rng.random((5, n), "float32")
        kernel(a, b, c := np.empty((n, n), "float32"))
        np.testing.assert_allclose(c, a @ b, rtol=1e-5)


spans = st.builds(
    lambda least, count, step: range(least, least + count * step, step),
    st.integers(0, 70),
    st.integers(2, 70),
    st.integers(1, 8),
)


@given(st.lists(spans, min_size=1, max_size=2), st.randoms())
def test_the_rules_cover_a_range_once(spans, rng):
    ranges = Ranges(dict(zip("ab", spans, strict=False)))
    groups = [(group, rng.randrange(3)) for group in ranges.searched()]
    assert all(
        point[name] in span for group, _ in groups for point in group for name, span in ranges.spans.items()
    )

    def snap(name, value):
        return max(each for each in ranges.spans[name] if each <= value), min(
            each for each in ranges.spans[name] if each > value
        )

    rules = list(
        itertools.starmap(
            Rule, partition({name: (span[0], span[-1]) for name, span in ranges.spans.items()}, groups, snap)
        )
    )
    assert all(sum(rule.holds(point) for rule in rules) == 1 for point in ranges.every(300))
    assert all(any(rule.holds(group[0]) for group, _ in groups) for rule in rules)


@given(st.lists(st.dictionaries(st.integers(0, 5), st.floats(1, 2), min_size=1), min_size=1))
def test_each_column_has_a_close_kernel(columns):
    kept, table = fewest_close(columns), losses(columns)
    assert all(min(table[each][at] for each in kept) <= CLOSE_RATIO for at in range(len(columns)))


@pytest.mark.parametrize(
    "text", ["a * b + 2", "(a + 1) // 2", "(a + 63) // 64", "3 * a * a * b", "7", "b - 1"]
)
def test_a_shape_gives_up_its_formula(text):
    ranges = Ranges({"a": range(1, 400), "b": range(1, 90)})
    points = [*ranges.checked(64), *ranges.every(30)]
    found = str(formula(points, [eval(text, each.copy()) for each in points]))
    assert all(
        eval(found, {**each, "floordiv": int.__floordiv__}) == eval(text, each.copy())
        for each in ranges.every(500)
    )
    assert formula(points, [each["a"] % 7 for each in points]) is None
