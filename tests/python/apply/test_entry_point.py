"""A shipped kernel gives the right answer or an error, whatever its caller does."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from rig import write
from tunefarm import CKernel, InputError, Space, Workload, export, load_best, load_model, tune
from tunefarm.apply.header import _spelt

REVERSE = "void run(const float *x, float *y, int n) { for (int i = 0; i < n; i++) y[i] = x[n - 1 - i]; }"


def tuned(folder, source, inputs, reference, **options):
    kernel = CKernel(write(folder / "k.c", source), **options)
    workload = Workload("w", kernel, Space({"UNUSED": [1]}), inputs, reference=reference)
    assert tune(workload, log=folder / "log").best.checked
    return folder / "log"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    def inputs(rng):
        return [rng.random(48, "float32"), np.empty(48, "float32"), np.int32(48)]

    folder = tmp_path_factory.mktemp("reverse")
    return tuned(folder, REVERSE, inputs, lambda x, y, n: [x[::-1]], flags=["-ffast-math"])


@pytest.fixture(scope="module")
def reverse(log):
    return load_best(log)


def floats(count=48):
    return np.arange(count, dtype="float32")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((np.arange(48.0), floats(), 48), "Argument 0"),
        ((floats(), floats(47), 48), "Argument 1"),
        ((floats(), floats().reshape(6, 8), 48), "Argument 1"),
        ((floats(), floats(), 47), "Argument 2"),
    ],
)
def test_what_was_never_checked_is_refused(reverse, arguments, named):
    before = arguments[1].copy()
    with pytest.raises(InputError, match=named):
        reverse(*arguments)
    assert (arguments[1] == before).all()


@pytest.mark.parametrize("shift", [0, 5])
def test_an_output_over_an_input_gets_the_right_answer(reverse, shift):
    memory = floats(64)
    reverse(memory[:48], output := memory[shift : shift + 48], 48)
    assert (output == floats()[::-1]).all()


def test_each_thread_gets_its_own_answer_at_any_address(reverse):
    def is_right(offset):
        x, y = floats(96)[offset : offset + 48], floats(96)[1:49]
        reverse(x, y, 48)
        return (y == x[::-1]).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, list(range(48)) * 10))


def test_loading_fast_math_leaves_subnormal_numbers_alone(log):
    program = "import sys, tunefarm; tunefarm.load_best(sys.argv[1]); x = 1e-310; sys.exit(x * 0.5 == 0)"
    assert subprocess.run([sys.executable, "-c", program, log]).returncode == 0


def test_the_c_entry_point_explains_its_code_and_the_raw_function_stays(log, tmp_path):
    export(log, tmp_path / "back.so")
    library, x, y = ctypes.CDLL(tmp_path / "back.so"), floats(), floats()
    library.back_error.restype = ctypes.c_char_p
    assert b"Argument 2 must be 48" in library.back_error(library.back_run(x.ctypes, y.ctypes, 9))
    assert library.back_run(x.ctypes, y.ctypes, 48) == 0 and y[0] == 47
    library.run(x.ctypes, y.ctypes, 9)
    assert y[0] == 8


def test_a_library_that_was_cut_short_is_an_input_error(log, tmp_path):
    export(log, path := tmp_path / "cut.so")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.so"):
        load_model(path)


def test_a_call_keeps_no_argument(tmp_path):
    source = "void run(const short *x, short *y) { for (int i = 0; i < 8; i++) y[i] = x[i]; }"

    def inputs(rng):
        return [rng.random(8).astype(ml_dtypes.bfloat16), np.empty(8, ml_dtypes.bfloat16)]

    kernel, (x, y) = (
        load_best(tuned(tmp_path, source, inputs, lambda x, y: [x])),
        inputs(np.random.default_rng(0)),
    )
    references = sys.getrefcount(x)
    kernel(x, y)
    assert sys.getrefcount(x) == references and (x == y).all()


@pytest.mark.parametrize("text", ['a "b" c', "$(x) `y`", "line\nbreak\\", "*/ ??/ é", "1); exit(3"])
@pytest.mark.parametrize("is_macro", [False, True])
def test_a_knobs_text_is_one_value_in_a_header(tmp_path, text, is_macro):
    main = f"#include <stdio.h>\n#define K {_spelt(text, is_macro)}\nint main() {{ fputs(K, stdout); }}"
    subprocess.run(["cc", "-std=c11", "-xc", "-", "-o", tmp_path / "a"], input=main.encode(), check=True)
    assert subprocess.run([tmp_path / "a"], capture_output=True).stdout == text.encode()
