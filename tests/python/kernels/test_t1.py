"""T1 problems in, and T4 results out."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, cli_json, run_cli
from tunefarm import InputError, Log, load_task
from tunefarm.kernels import t1

EXAMPLE = ROOT / "configs/workloads/stencil_t1.json"


def has_opencl():
    try:
        return bool(importlib.import_module("pyopencl").get_platforms())
    except Exception:
        return False


needs_opencl = pytest.mark.skipif(not has_opencl(), reason="there is no OpenCL platform")


def problem(folder, change):
    stated = json.loads(EXAMPLE.read_text())
    change(stated["ConfigurationSpace"], stated["KernelSpecification"])
    shutil.copy(EXAMPLE.with_suffix(".cl"), folder)
    (folder / "problem.json").write_text(json.dumps(stated, indent=1))
    return folder / "problem.json"


def workload(path):
    return t1.workload_of(str(path), path.read_text())


@needs_opencl
def test_a_problem_is_tuned_within_its_budget_and_its_results_pass_the_schema(tmp_path):
    log, results = tmp_path / "log.jsonl", tmp_path / "results_T4.json"
    summary = cli_json("tune", EXAMPLE, "--log", log)
    assert summary["trials"] == 12 and summary["best"]["checked"]
    run_cli("log", "convert", log, "-o", results)
    ours, theirs = Log(log).best(), Log(results).best()
    assert (theirs.trial.config, theirs.seconds, theirs.confirmed) == (ours.trial.config, ours.seconds, True)
    if (package := importlib.util.find_spec("kernel_tuner")) is None:
        pytest.skip("the published schemas come with Kernel Tuner, which is not installed")
    for schema, file in (("T4/1.0.0/results", results), ("T1/1.0.0/input", EXAMPLE)):
        text = (Path(package.origin).parent / f"schema/{schema}-schema.json").read_text()
        importlib.import_module("jsonschema").validate(json.loads(file.read_text()), json.loads(text))


@needs_opencl
@pytest.mark.parametrize(("answer", "code"), [("i + 1", 0), ("i + 2", 1)])
def test_stated_answers_are_checked(tmp_path, answer, code):
    def change(space, kernel):
        kernel["Arguments"][0] |= {"FillType": "Generator", "DataSource": "i"}
        reference = {"Name": "r", "TargetName": "y", "FillType": "Generator", "DataSource": answer}
        kernel["ReferenceArguments"] = [reference]

    summary = cli_json("tune", problem(tmp_path, change), "--trials", 1, expect=code, cwd=tmp_path)
    assert summary["errors"] == {"5" if code else "0": 1}


@pytest.mark.parametrize(
    ("keys", "items"),
    [
        ({}, [16384, 1, 1]),
        ({"GlobalSizeType": "CUDA", "GlobalSize": {"X": "100 / TILE", "Y": "2"}}, [25 * 8, 2, 1]),
        ({"ProblemSize": [1000, 3], "GridDivX": ["GROUP", "TILE"]}, [32 * 8, 3, 1]),
    ],
)
def test_launch_sizes_in_each_dialect(tmp_path, keys, items):
    kernel = workload(problem(tmp_path, lambda _, kernel: kernel.update(keys))).kernel
    assert kernel._global_size(GROUP=8, TILE=4) == items


def test_values_and_sizes_as_the_benchmark_hub_writes_them(tmp_path):
    def change(space, kernel):
        space["TuningParameters"][0]["Values"] = "[1, 2] + list(range(32, 64+1, 32))"
        space["TuningParameters"].append({"Name": "ON", "Type": "bool", "Values": "[true, False]"})
        kernel["ProblemSize"] = [100]
        kernel["Arguments"][0] |= {"Type": "double2", "Size": "ProblemSize[0] + max(TILE) - 1"}
        kernel["Arguments"][1] |= {"Type": "int16", "Size": 3, "FillType": "BinaryRaw", "DataSource": "y.bin"}

    np.array([1, 2, 3], "int16").tofile(tmp_path / "y.bin")
    path = problem(tmp_path, change)
    task = load_task(path)
    assert task.space.knobs["GROUP"] == [1, 2, 32, 64] and task.space.count == 30
    x, y, weight = workload(path).inputs(np.random.default_rng(0))
    assert (x.dtype, x.shape, y.tolist(), weight) == ("float64", (214,), [1, 2, 3], 0.25)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda space, _: space["TuningParameters"][0].update(Values="[open('x', 'w')]"), "not allowed"),
        (lambda space, _: space["TuningParameters"][0].update(Values="[1.5]"), "not a list of int"),
        (lambda space, _: space["TuningParameters"][0].update(Name="TILE"), "given twice"),
        (lambda _, kernel: kernel.update(Language="Vulkan"), "Vulkan.*Language"),
        (lambda _, kernel: kernel["LocalSize"].update(X="block_size_x"), "Unknown name 'block_size_x'"),
        (lambda _, kernel: kernel["Arguments"][0].update(FillType="Script"), "Script"),
        (lambda _, kernel: kernel["Arguments"][0].update(Size=10**15), "needs a Size"),
        (lambda _, kernel: kernel["Arguments"][2].update(Type="int32"), "cannot hold 0.25"),
        (lambda _, kernel: kernel["Arguments"][2].pop("FillValue"), "needs a FillValue"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, change, hint):
    with pytest.raises(InputError, match=f"problem.json.*{hint}"):
        workload(problem(tmp_path, change))
