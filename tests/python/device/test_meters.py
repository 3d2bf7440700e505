import ast
import contextlib
import math
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefarm import CKernel, Workload, guest
from tunefarm.device.meters import callgrind
from tunefarm.device.meters.instructions import count_instructions
from tunefarm.device.meters.process import MEMORY_VARIABLES, MeteredProcess
from tunefarm.pool import Environment
from tunefarm.records.failures import CandidateFailure
from tunefarm.studies.loading import load_workload
from tunefarm.studies.study import Study
from tunefarm.studies.suite import relative_error
from tunefarm.support.errors import SetupError

needs_valgrind = pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
PROFILE = """\
positions: instr line
events: Dr Ir
ob=(1) /a/lib.so
fn=(1) outer
0x10 3 1 20
cob=(2) /a/other.so
cfn=(2) inner'2
calls=4 0x80 9
+2 * 7 400
-1 +1 0 5
+1 +1 3

ob=(2)
fn=(2)
0x80 9 7 400
totals: 11 425
"""


def snippet(statement, setup=""):
    return {
        "kind": "snippet",
        "name": "s",
        "folder": "/",
        "sizes": {},
        "setup": setup,
        "statement": statement,
    }


def test_a_profile_gives_each_function_its_own_cost():
    assert callgrind.parse(PROFILE.splitlines()) == {
        ("/a/lib.so", "outer"): 25,
        ("/a/other.so", "inner'2"): 400,
    }


@given(st.lists(st.sampled_from(PROFILE.splitlines()) | st.text(max_size=12)))
def test_a_damaged_profile_is_read_or_refused(lines):
    with contextlib.suppress(SetupError):
        assert all(isinstance(count, int) for count in callgrind.parse(lines).values())


@pytest.mark.parametrize(
    ("library", "function", "name"),
    [
        ("/v/sp/numpy/_core/_um.cpython-312-x86_64-linux-gnu.so", "add.isra.0", "add [numpy/core/_um.so]"),
        ("/v/sp/numpy/core/_um.cpython-39-x86_64-linux-gnu.so", "add'2", "add [numpy/core/_um.so]"),
        ("/v/sp/np.libs/libblas64_p-r0-0cf96a72.3.23.dev.so", "0x00ab", "(unnamed) [np.libs/libblas64_p.so]"),
        ("/v/lib/libpython3.11.so.1.0", "f", "f [libpython.so]"),
        ("/usr/lib/libc.so.6", "memcpy@@GLIBC_2.14", "memcpy [libc.so]"),
    ],
)
def test_names_do_not_depend_on_the_environment(library, function, name):
    assert callgrind.function_name(library, function, ["/v/sp", "/v"]) == name


def test_the_guest_keeps_to_python_38():
    files = list(Path(guest.__file__).parent.glob("*.py"))
    assert len(files) > 1 and all(ast.parse(path.read_text(), feature_version=(3, 8)) for path in files)


def test_relative_error():
    wanted = [np.array([1.0, np.nan, -4.0])]
    assert relative_error([np.array([2.0, np.nan, -4.0])], wanted) == 0.25
    assert relative_error([np.array([1.0, 0.0, -4.0])], wanted) == math.inf
    assert relative_error([np.zeros(2)], wanted) is None


def test_peak_memory_is_what_is_held_at_once():
    order = snippet("b'x' * (20 << 20); b'x' * (30 << 20)", "kept = b'x' * (10 << 20); b'x' * (90 << 20)")
    with contextlib.closing(MeteredProcess(order, Environment(env=MEMORY_VARIABLES), 30)) as process:
        assert process.read("peak_memory_bytes") == pytest.approx(40 << 20, rel=0.05)


def test_compile_time_is_what_only_the_first_calls_pay():
    order = snippet("time.sleep(wait); wait = 0", "import time; wait = 0.3")
    with contextlib.closing(MeteredProcess(order, Environment(), 30)) as process:
        assert process.read("compile_seconds") > 0.2


def test_a_missing_valgrind_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SetupError, match="apt install valgrind"):
        count_instructions(snippet("1"), Environment(), 30)


@needs_valgrind
def test_only_the_statement_is_counted():
    setup = "values = [0.5] * 1000; sum(range(99999))"
    empty, once, twice = (
        sum(count_instructions(snippet(statement, setup), Environment(), 30).values())
        for statement in ("pass", "sum(values)", "sum(values); sum(values)")
    )
    assert empty < 50 and once > 5000 and twice == pytest.approx(2 * once, rel=0.01)


def count_c(tmp_path, source):
    (tmp_path / "k.c").write_text(source)
    workload = Workload("k", CKernel(tmp_path / "k.c"), inputs=lambda rng: [np.zeros(64, "float32")])
    with Study("test", None, None, None, 30) as study:
        return study.instructions(load_workload(study, workload, {}))


@needs_valgrind
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The kernel is in x86 assembly")
def test_a_c_kernel_is_counted_exactly_and_built_for_valgrind(tmp_path):
    guard = "#ifdef __AVX512F__\n#error valgrind cannot run this\n#endif\n"
    counts = count_c(tmp_path, guard + 'void run(float *x) { __asm__(".rept 1000; nop; .endr"); }')
    assert 1001 <= counts.pop("run [kernel.so]") <= 1002 and sum(counts.values()) < 50


@needs_valgrind
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The kernel is in x86 assembly")
def test_avx512_gets_a_clear_message(tmp_path):
    with pytest.raises(CandidateFailure, match=r"valgrind cannot run an AVX-512 .*x86-64-v3"):
        count_c(tmp_path, 'void run(float *x) { __asm__("vaddps %zmm0, %zmm0, %zmm0"); }')
