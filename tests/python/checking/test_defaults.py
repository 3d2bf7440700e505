"""With default settings, the fastest kernel that is right wins, on arguments as the user gave them."""

import numpy as np
import pytest

from rig import Rig, write
from tunefarm import CKernel, InputError, Log, PythonKernel, Space, Workload, load_task, tune

SLOW_IF_RIGHT = "for (volatile int wait = 0; wait < 20000 * RIGHT; wait++) {}"


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def run(rig, tmp_path):
    def run(kernel, inputs, reference, knob=(0, 1), **options):
        if isinstance(kernel, str):
            text = "#include <complex.h>\n#include <math.h>\n#include <stdlib.h>\n" + kernel
            kernel = CKernel(write(tmp_path / "k.c", text.replace("WAIT", SLOW_IF_RIGHT)))
        workload = Workload("w", kernel, Space({"RIGHT": list(knob)}), inputs, reference=reference, **options)
        return tune(workload, log=tmp_path / "log", builder=rig.builder, runner=rig.runner)

    return run


def floats(shape, results):
    return lambda rng: [rng.standard_normal(shape, "float32"), np.empty(results, "float32")]


VARIANCE = """void run(const float *x, float *y) { WAIT
  float mean = 0, squares = 0;
  for (int i = 0; i < 64; i++) mean += x[i] / 64;
  for (int i = 0; i < 64; i++) squares += (x[i] - RIGHT * mean) * (x[i] - RIGHT * mean) / 64;
  *y = squares - !RIGHT * mean * mean; }"""
POINT = np.dtype([("x", "float32"), ("count", "int16")], align=True)
CASES = {
    "a common offset": (VARIANCE, floats(64, 1), lambda x, y: [x.astype(float).var(keepdims=True)]),
    "a square that overflows": (
        "void run(const float *x, "
        "float *y) { WAIT *y = RIGHT ? hypotf(x[0], x[1]) : sqrtf(x[0] * x[0] + x[1] * x[1]); }",
        floats(2, 1),
        lambda x, y: [np.hypot(x[:1], x[1:])],
    ),
    "large integers": (
        """void run(const int *x, long *y) { WAIT
          for (int i = 0; i < 64; i++) y[i] = RIGHT ? (long)x[i] * x[i] : x[i] * x[i]; }""",
        lambda rng: [rng.integers(-100, 100, 64, "int32"), np.empty(64, "int64")],
        lambda x, y: [x.astype("int64") ** 2],
    ),
    "a leak": (
        """void run(const float *x, float *y) { WAIT
          volatile float *own = malloc(4096); own[0] = x[0]; y[0] = own[0];
          if (RIGHT) free((void *)own); }""",
        floats(1, 1),
        lambda x, y: [x],
    ),
    "Fortran order": (
        "void run(const float *x, "
        "float *y) { WAIT for (int i = 0; i < 5; i++) y[i] = x[RIGHT ? i : 3 * i]; }",
        lambda rng: [np.asfortranarray(rng.random((5, 3), "float32")), np.empty(5, "float32")],
        lambda x, y: [x[:, 0]],
    ),
    "one array twice": (
        "void run(const float *a, const float *b, float *y) { WAIT *y = *a * ((a == b) == RIGHT); }",
        lambda rng: [x := rng.random(1, "float32"), x, np.empty(1, "float32")],
        lambda a, b, y: [a],
    ),
    "complex numbers": (
        """void run(const float complex *x, float complex *y) { WAIT
          for (int i = 0; i < 9; i++) y[i] = RIGHT ? conjf(x[i]) : x[i]; }""",
        lambda rng: [rng.random(18, "float32").view("complex64"), np.empty(9, "complex64")],
        lambda x, y: [x.conj()],
    ),
    "structs": (
        """struct point { float x; short count; };
        void run(const struct point *p, float *y) { WAIT
          for (int i = 0; i < 9; i++) y[i] = p[i].x * (RIGHT ? p[i].count : 1); }""",
        lambda rng: [
            np.array([(rng.random(), rng.integers(2, 9)) for _ in range(9)], POINT),
            np.empty(9, "f"),
        ],
        lambda points, y: [points["x"] * points["count"]],
    ),
    "an array that the next call overwrites": (
        PythonKernel(lambda RIGHT: lambda x, kept=np.empty(9): np.sqrt(x, out=None if RIGHT else kept)),  # noqa: B008
        lambda rng: [rng.random(9)],
        lambda x: [x**0.5],
    ),
    "strides": (
        PythonKernel(lambda RIGHT: lambda x: x * (x.strides == (8 << RIGHT,))),
        lambda rng: [rng.random(18)[::2]],
        lambda x: [x],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_right_kernel_wins_and_the_other_is_refused(run, case):
    result = run(*CASES[case])
    assert result.best.config == {"RIGHT": 1} and result.best.checked and not result.best.caveats
    assert result.errors.get(5) == 1


def test_if_all_fail_under_stress_there_is_no_winner(run, tmp_path):
    result = run(*CASES["a common offset"], knob=[0])
    assert result.best is None and Log(tmp_path / "log").best() is None
    assert "strict=False" in result.failures[0].message and "added to each" in result.failures[0].message
    assert run(*CASES["a common offset"], knob=[0], strict=False).best.caveats


def test_with_no_reference_a_knob_that_breaks_the_kernel_cannot_win(run):
    source = "void run(const float *x, float *y) { WAIT for (int i = 0; i < 8 + RIGHT; i++) y[i] = x[i]; }"
    result = run(source, floats(9, 9), None, knob=[1, 0])
    assert result.best.config == {"RIGHT": 1} and result.errors.get(5) == 1


def test_an_output_beside_one_that_is_updated_must_be_written_whole(run):
    source = """void run(float *x, float *y) { WAIT
      for (int i = 0; i < 8; i++) { x[i] += 1; if (RIGHT || i < 4) y[i] = 0; } }"""

    def inputs(rng):
        return [rng.random(8, "float32"), np.zeros(8, "float32")]

    assert run(source, inputs, lambda x, y: [x + 1, np.zeros(8, "float32")]).best.config == {"RIGHT": 1}


def test_arrays_that_overlap_in_part_are_refused_by_name():
    workload = Workload(
        "w", PythonKernel(lambda: np.add), inputs=lambda rng: [(x := rng.random(9))[1:], x[:-1]]
    )
    with pytest.raises(InputError, match="Arguments 0 and 1 overlap"):
        load_task(workload)
