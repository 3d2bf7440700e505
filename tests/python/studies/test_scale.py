import contextlib
import importlib.util

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT, run_cli
from tunefarm.device.meters.process import MeteredProcess
from tunefarm.pool import Environment
from tunefarm.report.scale import scale_text
from tunefarm.report.scale_plot import write_plot
from tunefarm.studies.fit import fit, largest_under
from tunefarm.studies.scale import scale
from tunefarm.support.errors import InputError, TunefarmError

EXAMPLES = ROOT / "configs" / "studies"
SIZES = [8, 16, 32, 64, 128, 256]
MIB = 1 << 20
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


@given(st.floats(0, 10), st.floats(1e-9, 1e3), st.sampled_from([1, 2, 3]))
def test_a_fit_recovers_its_curve(constant, unit, power):
    curve = fit(SIZES, [unit * (constant + size**power) for size in SIZES], 0.1)
    assert curve.at(1000) == pytest.approx(unit * (constant + 1000**power), rel=1e-6)
    assert largest_under(curve, curve.at(300.5), 10**6) == 300


@pytest.mark.parametrize("edge", SIZES[:-1])
def test_a_cliff_anywhere_withholds_the_fit(edge):
    curve = fit(SIZES, [(4 + size) * (3 if size > edge else 1) for size in SIZES], 0.12)
    assert curve.at(100) is None and "misses size" in curve.withheld


def test_too_few_sizes_withhold_the_fit():
    assert "needs 4" in fit([1, 2, 3], [1, 2, 3], 0.1).withheld


def test_the_largest_size_under_a_memory_limit_is_run(python_workload, bare_python, tmp_path):
    workload = python_workload("np.ones((len(x), 1 << 17))")  # 1 MiB for each unit of size.
    found = scale(
        workload, values=[2, 4, 8, 16], memory_limit_bytes=40 * MIB, predict=[6], python=bare_python
    )
    best = found.recommended
    assert 36 <= best.size <= 40 and best.extrapolated and best.measured.peak_memory_bytes <= 40 * MIB
    assert found.predictions[0].peak_memory_bytes == pytest.approx(6 * MIB, rel=0.1)
    assert not found.predictions[0].extrapolated
    write_plot(found, tmp_path / "plot.svg")
    assert "recommended" in (tmp_path / "plot.svg").read_text()


def test_a_sweep_backs_off_and_a_cliff_withholds(python_workload, bare_python, tmp_path):
    body = "np.empty(1 << 50) if len(x) > 30 else np.ones((len(x), 1 << (18 if len(x) > 10 else 10)))"
    found = scale(python_workload(body), sizes={"n": 64}, memory_limit_bytes=20 * MIB, python=bare_python)
    statuses = {point.size: point.status for point in found.points}
    assert (statuses[64], statuses[32], statuses[16]) == ("out_of_memory", "out_of_memory", "ok")
    assert "misses size" in found.memory.withheld
    assert found.recommended.size == 8 and found.recommended.peak_memory_bytes is None
    assert "Memory: no prediction" in scale_text(found)
    write_plot(found, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_compiled_workload_is_swept():
    found = scale(EXAMPLES / "softmax_c.py", values=[512, 2048], predict=[64])
    small, large = found.points
    assert (found.parameter, found.predictions[0].seconds) == ("rows", None)
    assert large.peak_memory_bytes - small.peak_memory_bytes == pytest.approx(6 * MIB, rel=0.1)


def test_wrong_input(python_workload, bare_python):
    with pytest.raises(InputError, match="Unknown size 'm'"):
        scale(python_workload("pass"), parameter="m", python=bare_python)
    with pytest.raises(TunefarmError, match=r"No size could be run.*work\.py:5: ZeroDivisionError"):
        scale(python_workload("1 / 0"), python=bare_python)


@needs_torch
def test_the_skyline_example_is_broken_down_by_operator():
    settings = ["--config", EXAMPLES / "scale.toml", "--memory-limit-mib", 999, "--latency-limit-ms", 9999]
    text = run_cli("scale", *settings, EXAMPLES / "mlp.py", "--value", 32).stdout
    assert "Recommended: batch_size=32" in text
    rows = {tuple(line.split()[-2:]): line.split() for line in text.splitlines()[-6:]}
    assert rows["linear", "mlp.py:15"][4:8] == ["514", "KiB", "64", "KiB"]
    assert rows["relu", "mlp.py:16"][4:8] == ["0", "B", "64", "KiB"]
    assert all(float(row[0]) > 0 and float(row[2]) > 0 for row in rows.values())


GOOD_ENTRY = """\
def skyline_model_provider(): return abs
def skyline_input_provider(batch_size=2): return (batch_size,)
def skyline_iteration_provider(model): return lambda x: model(x)
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("skyline_model_provider", "other", ":3: The file defines no function skyline_model_provider"),
        ("model_provider()", "model_provider(size)", ":1: .*wrong parameters"),
        ("batch_size=2", "batch_size", ":2: batch_size needs a whole number"),
        ("batch_size=2", "size=2", ":2: .*wrong parameters"),
        ("provider(model)", "provider()", ":3: .*wrong parameters"),
        ("return abs", "return None", ":1: It must return the model"),
        ("(batch_size,)", "batch_size", ":2: It must return a tuple"),
        ("lambda x: model(x)", "1", ":3: It must return a function"),
        ("lambda x:", "lambda x, y:", ":3: The iteration cannot take the 1 value"),
    ],
)
def test_a_wrong_skyline_entry_is_reported_at_its_line(write, tmp_path, old, new, message):
    write("torch.py", "def manual_seed(seed): pass")  # The checks need no more of it, and this loads at once.
    text = GOOD_ENTRY.replace(old, new)
    order = {
        "kind": "skyline",
        "name": "entry",
        "path": str(tmp_path / "entry.py"),
        "text": text,
        "sizes": {},
    }
    process = MeteredProcess(order, Environment(), 30)
    with contextlib.closing(process), pytest.raises(InputError, match=f"entry.py{message}"):
        process.prepare()
