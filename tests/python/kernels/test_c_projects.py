"""CKernels of several sources, whose flags follow the knobs."""

import shutil

import numpy as np
import pytest

from tunefarm import (
    CKernel,
    InputError,
    LocalBuilder,
    MeasureInput,
    Session,
    Space,
    Workload,
    export,
    load_best,
    load_task,
)

SOURCES = {
    "main.c": '#include "scale.h"\n#define GLUE(a, b) a##b\n'
    "void run(const float *x, float *y) {\n"
    "  for (int i = 0; i < 64; i += GLUE(ST, EP)) for (int j = i; j < i + GLUE(ST, "
    "EP); j++) y[j] = scale(x[j]);\n}",
    "lib/scale.cpp": 'extern "C" {\n#include "scale.h"\n}\nfloat scale(float x) { return FACTOR * x; }',
    "include/scale.h": "float scale(float x);",
    "cc": '#!/bin/sh\necho "$@" >> "$(dirname "$0")/calls"\nexec gcc "$@"',
    "project.py": """
import numpy as np
from tunefarm import CKernel, Space, Workload
workload = Workload(
    "project",
    CKernel(["main.c", "lib/scale.cpp"], flags=lambda OPT, k: ["-I", "include", OPT, "", f"-DFACTOR={k}"]),
    Space({"OPT": ["-O1", ["-O2", "-flto"]], "STEP": [1, 4]}),
    lambda rng, k=3: [rng.random(64, "float32"), np.empty(64, "float32")],
    reference=lambda x, y, *, k: [k * x],
)""",
}


@pytest.fixture
def project(tmp_path):
    for name, text in SOURCES.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "project/cc").chmod(0o755)
    return tmp_path / "project"


def workload_of(kernel, **knobs):
    return Workload("project", kernel, Space(knobs), lambda rng: [np.ones(64, "float32")] * 2)


def test_only_what_a_knob_changes_is_compiled_again(project, tmp_path):
    kernel = CKernel(
        ["main.c", "lib/scale.cpp"],
        flags=lambda OPT: ["-Iinclude", OPT],
        compiler=str(project / "cc"),
        home=project,
    )
    task = load_task(workload_of(kernel, OPT=["-O1", "-O2"], STEP=[1, 2, 4], FACTOR=[2]))
    with LocalBuilder(n_parallel=1, cache_dir=tmp_path / "cache") as builder:
        builds = builder.build([MeasureInput(task, each) for each in task.space])
    assert [each.error_msg for each in builds] == [""] * 6
    compiled = [line for line in (project / "calls").read_text().splitlines() if line.startswith("-c ")]
    assert [sum(name in line for line in compiled) for name in ("main.c", "scale.cpp")] == [6, 2]


def test_a_winner_is_shipped_from_its_files_and_from_its_log_alone(project, tmp_path, monkeypatch):
    log, x, y = tmp_path / "log.jsonl", np.arange(64, dtype="float32"), np.zeros(64, "float32")
    with Session(project / "project.py", log, sizes={"k": 5}) as session:
        assert session.measure({"OPT": ["-O2", "-flto"], "STEP": 4}).result.checked
    assert "-flto" in export(log, tmp_path / "project.so").recipe["flags"]
    shutil.rmtree(project)
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "another user's"))
    load_best(log)(x, y)
    np.testing.assert_array_equal(y, 5 * x)


def test_flags_that_another_user_chose_need_trust(project, tmp_path, monkeypatch):
    log = tmp_path / "log.jsonl"
    with Session(project / "project.py", log) as session:
        assert session.measure({"OPT": "-Og", "STEP": 1}).result.ok
    monkeypatch.setenv("TUNEFARM_CACHE_DIR", str(tmp_path / "another user's"))
    with pytest.raises(InputError, match="--trust"):
        export(log, tmp_path / "project.so")


def test_mistakes_are_named(project):
    with pytest.raises(InputError, match="a list of them"):
        CKernel([])
    for flags, message in [(lambda OTP: [OTP], "OTP.*OPT"), (lambda OPT: OPT, "must return a list")]:
        with pytest.raises(InputError, match=message):
            load_task(workload_of(CKernel("main.c", flags=flags, home=project), OPT=["-O1"]))
