import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import EXAMPLES, Rig, write
from tunefarm import CKernel, InputError, LocalBuilder, MeasureInput, SetupError, Workload, load_task
from tunefarm.builder.worker import ArtifactCache

SET = "void run(double *y) { y[0] = VALUE; }\n"


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def workload_of(path, **options):
    kernel = CKernel(path, **options)
    return Workload("set", kernel, inputs=lambda rng: [rng.random(1)], reference=lambda y: [[1.0]])


def test_the_key_covers_headers_flags_knobs_and_compiler(rig, tmp_path):
    source = write(tmp_path / "set.c", '#include "value.h"\n' + SET)
    header = write(tmp_path / "my headers" / "value.h", "#define VALUE (1 + K)\n")
    compiler = write(tmp_path / "my cc", '#!/bin/sh\n[ "$1" = --version ] && exec cat "$0.v"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    version = write(tmp_path / "my cc.v", "1.0")

    def cached(flags=(), k=0):
        workload = workload_of(source, flags=["-I", str(header.parent), *flags], compiler=str(compiler))
        with LocalBuilder() as builder:
            (build,) = builder.build([MeasureInput(workload, {"K": k})])
        assert build.filename, build.output
        return build.cached

    assert [cached(), cached(), cached(["-O1"]), cached(k=1)] == [False, True, False, False]
    write(header, "#define VALUE (2 + K)\n")
    assert not cached()
    write(version, "2.0")
    assert [cached(), cached()] == [False, True]


def test_two_builders_share_a_cache_at_once(rig, tmp_path):
    task = load_task(EXAMPLES / "double.py")
    inputs = [MeasureInput(task, {"TILE": tile}) for tile in (12, 13, 12, 13)]
    with (
        LocalBuilder(cache_dir=tmp_path) as one,
        LocalBuilder(cache_dir=tmp_path) as two,
        ThreadPoolExecutor() as threads,
    ):
        first, second = threads.map(lambda builder: builder.build(inputs), (one, two))
    assert {build.filename for build in first + second} == set(map(str, tmp_path.glob("*/*.so")))
    assert len({build.filename for build in first}) == 2
    assert all(result.checked for result in rig.runner.run(inputs, second))


def test_the_cap_drops_the_least_used_and_spares_a_running_tuners(tmp_path):
    cache, ages = (
        ArtifactCache.at(tmp_path, max_bytes=2500),
        {"used": 5000, "old": 4000, "recent": 30, "newer": 20},
    )
    holds, files = [cache.join(), cache.join()], {}
    for key, age in ages.items():
        files[key] = cache.folder / cache.add(key, key.encode().ljust(1000), ".so").artifact
        for path in (files[key], cache.folder / f"{key}.json"):
            os.utime(path, (time.time() - age,) * 2)
    os.utime(killed := write(cache.folder / "killed.partial", ""), (0, 0))
    assert cache.find("used") and not cache.find("never")
    cache.leave(holds[0])
    assert {key for key in ages if files[key].exists()} == {"used", "recent", "newer"} and not killed.exists()
    cache.leave(holds[1])
    assert {key for key in ages if files[key].exists()} == {"used", "newer"}


def test_a_custom_build_func_and_its_failures(rig, tmp_path):
    inputs = [MeasureInput(workload_of(write(tmp_path / "set.c", SET)), {"VALUE": 1})]

    def result_with(build_func):
        with LocalBuilder(build_func=build_func) as builder:
            return rig.runner.run(inputs, builder.build(inputs))[0]

    assert result_with(
        lambda output, objects: subprocess.run(["cc", "-shared", "-o", output, *objects])
    ).checked
    assert "did not write" in result_with(lambda output, objects: None).error_msg
    assert "ZeroDivisionError" in result_with(lambda output, objects: 1 / 0).error_msg
    crashed = result_with(lambda output, objects: os.abort())
    assert (crashed.error_no, crashed.cause) == (2, "signal")


def test_the_message_is_the_compilers_complaint_whatever_the_path(rig, tmp_path):
    source = write(tmp_path / "error" / "undefined.c", SET)
    (result,) = rig.measure(workload_of(source), [{"VALUE": "nonsense"}])
    assert "error:" in result.error_msg and "nonsense" in result.error_msg and str(source) in result.output


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_cxx_needs_extern_c_and_says_so(rig, tmp_path):
    (result,) = rig.measure(workload_of(write(tmp_path / "a.cpp", SET)), [{"VALUE": 1}])
    assert 'extern "C"' in result.error_msg
    source = write(tmp_path / "b.cpp", 'extern "C" ' + SET)
    assert rig.causes(workload_of(source), [{"VALUE": "*new double(1)"}]) == ["right"]


def test_a_kernel_may_share_its_name_with_the_c_library(rig, tmp_path):
    source = write(tmp_path / "set.c", SET.replace("run", "select"))
    assert rig.causes(workload_of(source, function="select"), [{"VALUE": True}]) == ["right"]


def test_a_broken_set_up_raises(rig, tmp_path, monkeypatch):
    inputs = [MeasureInput(load_task(EXAMPLES / "double.py"), {"TILE": 14})]
    with (
        LocalBuilder(cache_dir=write(tmp_path / "file", "")) as builder,
        pytest.raises(SetupError, match="TUNEFARM_CACHE_DIR"),
    ):
        builder.build(inputs)
    monkeypatch.setenv("CC", "no-such-cc")
    with LocalBuilder() as builder, pytest.raises(SetupError, match="no-such-cc"):
        builder.build(inputs)


def test_an_artifact_that_has_gone_is_no_fault_of_the_candidate(rig):
    inputs = [MeasureInput(load_task(EXAMPLES / "double.py"), {"TILE": 15})]
    builds = rig.builder.build(inputs)
    Path(builds[0].filename).unlink()
    assert rig.runner.run(inputs, builds)[0].farm_fault


@pytest.mark.parametrize("options", [{"timeout": 0}, {"n_parallel": -1}, {"build_func": "gcc"}])
def test_bad_options(options):
    with pytest.raises(InputError):
        LocalBuilder(**options)
