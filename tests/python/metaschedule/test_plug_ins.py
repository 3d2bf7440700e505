"""The plug-ins inside TVM's real tuning loop, and called directly."""

import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, cli_json
from tunefarm import InputError, LocalBuilder, LocalFarm, Log, TunefarmError
from tunefarm.apply.export import load_best
from tunefarm.apply.rebuild import Rebuilder
from tunefarm.kernels.cuda import find_nvcc
from tunefarm.metaschedule import Builder, Database, Runner
from tunefarm.metaschedule.artifact import Note
from tunefarm.records.foreign.metaschedule import knobs_of
from tunefarm.support import cpu
from tunefarm.tvm_api.compiler import as_module, plain
from tunefarm.tvm_api.modules import ms, tvm, tvm_ffi

te = tvm.te
TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 1})
QUICK = {"strategy": "replay-trace", "cost_model": "random", "num_tuning_cores": 1, "seed": 1}


def with_fresh_logging(tune):
    """TVM's logging set-up fails on the unnamed handlers that pytest adds to a logger it has configured."""

    def call(*arguments, **options):
        logging.getLogger("tvm.s_tir.meta_schedule").handlers.clear()
        return tune(*arguments, **options)

    return call


tune_tir, tune_relax = map(with_fresh_logging, (ms.tune_tir, ms.relax_integration.tune_relax))


def dense(n=48):
    x, w, k = te.placeholder((32, 64), name="X"), te.placeholder((n, 64), name="W"), te.reduce_axis((0, 64))
    free = {"layout_free_placeholders": [w]}
    y = te.compute((32, n), lambda i, j: te.sum(x[i, k] * w[j, k], k), name="Y", attrs=free)
    return te.create_prim_func([x, w, y])


def elementwise(operation):
    a, b = te.placeholder((256,), name="A"), te.placeholder((256,), name="B")
    return te.create_prim_func([a, b, te.compute((256,), lambda i: operation(a[i], b[i]), name="C")])


def add():
    return elementwise(lambda a, b: a + b)


def multiply():
    return elementwise(lambda a, b: a * b)


def built(builder, *functions):
    results = builder.build([ms.builder.BuilderInput(tvm.IRModule({"main": f}), TARGET) for f in functions])
    return [
        ms.runner.RunnerInput(result.artifact_path, "cpu", ms.arg_info.ArgInfo.from_prim_func(function))
        for result, function in zip(results, functions, strict=True)
    ]


def outcomes(runner, inputs):
    return [future.result() for future in runner.run(inputs)]


def artifacts():
    return list(Path(os.environ["TMPDIR"]).glob("tunefarm-*/*/tunefarm.json"))


def seconds_of(record):
    return float(record.run_secs[0])


@pytest.fixture(scope="module")
def builder(warm_compiler):
    with Builder() as builder:
        yield builder


@pytest.fixture(scope="module")
def tuned(builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    before = artifacts()
    with Runner(reference=dense(), log=folder / "log.jsonl") as runner:
        database = tune_tir(
            dense(), TARGET, str(folder), 12, num_trials_per_iter=4, builder=builder, runner=runner, **QUICK
        )
    assert artifacts() == before
    return folder, database


def test_a_layout_free_dense_is_tuned_and_checked(tuned):
    folder, database = tuned
    trials = list(Log(folder / "log.jsonl").trials())
    assert len(trials) == len(database) == 12
    assert all(trial.result.checked and not trial.result.lower_bound for trial in trials)
    assert any("TransformLayout" in str(trial.recipe["trace"]) for trial in trials)
    assert "tvm.s_tir.tensor_intrin" not in sys.modules


def test_the_databases_top_record_is_the_confirmed_winner(tuned):
    folder, database = tuned
    best = Log(folder / "log.jsonl").best()
    top = min(database.get_all_tuning_records(), key=seconds_of)
    assert best.confirmed
    assert knobs_of(plain(top.trace.as_json())) == best.trial.config


def test_our_database_compiles_the_same_winner_and_matches_the_target(tuned, caplog):
    folder, stock = tuned
    ours = Database(folder / "log.jsonl")
    compile_tir = ms.tir_integration.compile_tir
    assert len(ours) == len(ours.get_all_tuning_records()) == 12
    assert tvm_ffi.structural_equal(*(compile_tir(each, dense(), TARGET).mod for each in (ours, stock)))
    assert compile_tir(ours, dense(), "llvm") is not None
    assert compile_tir(ours, dense(16), TARGET) is None
    for other in ({"kind": "cuda", "arch": "sm_80"}, {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}):
        assert compile_tir(ours, dense(), tvm.target.Target(other)) is None
    assert "has that function, but not for cuda" in caplog.text
    assert len(Database(folder / "log.jsonl", target="cuda")) == 0
    with pytest.raises(Exception, match="Cannot read"):
        compile_tir(Database(folder / "absent.jsonl"), dense(), TARGET)


def test_a_loaded_winner_takes_its_weights_in_their_own_layout(tuned):
    x, w, y = (np.random.default_rng(0).random(shape, "float32") for shape in [(32, 64), (48, 64), (32, 48)])
    load_best(tuned[0] / "log.jsonl")(x, w, y)
    np.testing.assert_allclose(y, x @ w.T, rtol=1e-4)


def test_tvms_own_database_is_measured_again_and_checked(tuned):
    (workload,) = cli_json("remeasure", tuned[0], "--top", 3)["workloads"]
    assert [(record["checked"], record["error_no"]) for record in workload["records"]] == [(True, 0)] * 3


def test_tuning_into_our_database_keeps_one_rich_record_each(builder, tmp_path):
    log = tmp_path / "log.jsonl"
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=16, init_min_unmeasured=8, genetic_num_iters=1
    )
    with Runner(reference=lambda x, w: x @ w.T, log=log, cold=True) as runner:
        options = QUICK | {"strategy": strategy, "builder": builder, "runner": runner}
        database = tune_tir(
            dense(), TARGET, str(tmp_path), 6, num_trials_per_iter=3, database=Database(log), **options
        )
    assert [trial.result.checked for trial in Log(log).trials()] == [True] * len(database)
    copy = Database(tmp_path / "copy.jsonl")
    for record in database.get_top_k(database.commit_workload(as_module(dense())), 2):
        copy.commit_tuning_record(record)
    assert Log(tmp_path / "copy.jsonl").best().trial.config == Log(log).best().trial.config


def test_relax_tasks_of_equal_shapes_keep_their_own_references_and_incumbents(builder, tmp_path):
    from tvm import relax

    x, y = (relax.Var(name, relax.TensorType((16, 16), "float32")) for name in "xy")
    blocks = relax.BlockBuilder()
    with blocks.function("main", [x, y]):
        with blocks.dataflow():
            product = blocks.emit(relax.op.matmul(x, y))
            result = blocks.emit_output(relax.op.matmul(blocks.emit(relax.op.add(product, y)), product))
        blocks.emit_func_output(result)
    model = blocks.get()
    lowered = relax.get_pipeline("zero")(model)
    with Runner(reference=lowered, log=tmp_path / "log.jsonl") as runner:
        options = {"strategy": "replay-trace", "cost_model": "random", "builder": builder, "runner": runner}
        tune_relax(lowered, {}, TARGET, str(tmp_path), 4, 2, num_trials_per_iter=2, **options)
    log = Log(tmp_path / "log.jsonl")
    assert sorted(info.name for info in log.workloads()) == ["add", "matmul"]
    assert all(trial.result.checked for trial in log.trials())
    with TARGET, Database(log):
        applied = relax.transform.MetaScheduleApplyDatabase()(lowered)
    assert applied["matmul"].attrs["tirx.is_scheduled"]
    machine = relax.VirtualMachine(
        ms.relax_integration.compile_relax(Database(log), model, TARGET, {}), tvm.cpu()
    )
    a, b = np.random.default_rng(0).random((2, 16, 16), "float32")
    answer = machine["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(b)).numpy()
    np.testing.assert_allclose(answer, (a @ b + b) @ (a @ b), rtol=1e-4)


def test_a_tensorized_kernel_trace_can_be_applied_in_a_fresh_worker(builder, tmp_path):
    if "avx512bw" not in cpu.here():
        pytest.skip("needs a CPU with AVX-512")
    x, w = te.placeholder((16, 64), "uint8", "X"), te.placeholder((2, 16, 16, 4), "int8", "W")
    k = te.reduce_axis((0, 64))

    def element(i, j):
        return te.sum(x[i, k].astype("int32") * w[j // 16, k // 4, j % 16, k % 4].astype("int32"), k)

    function = te.create_prim_func([x, w, te.compute((16, 32), element, name="Y")])
    target = {"kind": "llvm", "mcpu": "skylake-avx512", "num-cores": 1}
    with Runner(reference=function, log=tmp_path / "log.jsonl") as runner:
        tune_tir(function, target, str(tmp_path), 4, builder=builder, runner=runner, **QUICK)
    log = Log(tmp_path / "log.jsonl")
    trial = next(trial for trial in log.trials() if "Tensorize" in str(trial.recipe))
    order = Rebuilder(log.workloads()[0]).order(trial)
    with LocalBuilder(cache_dir=tmp_path) as fresh:
        build = fresh.submit(order).result()
    # TVM 0.27 schedules with its x86 intrinsics, but then fails to compile them.
    assert build.error_no == trial.result.error_no
    assert any("tensorize" in step for step in build.recipe["schedule"])


def test_our_runner_checks_what_tvms_builder_makes(warm_compiler, tmp_path):
    def without_intrinsics():
        import types

        sys.modules["tvm.s_tir.tensor_intrin"] = types.ModuleType("unused")

    stock = ms.builder.LocalBuilder(max_workers=1, timeout_sec=120, initializer=without_intrinsics)
    with Runner(reference=dense(), log=tmp_path / "log.jsonl") as runner:
        tune_tir(dense(), TARGET, str(tmp_path), 2, builder=stock, runner=runner, **QUICK)
    assert [trial.result.checked for trial in Log(tmp_path / "log.jsonl").trials()] == [True, True]


def test_tvms_runner_times_what_our_builder_makes(builder, tmp_path):
    stock = ms.runner.LocalRunner(120, ms.runner.EvaluatorConfig(1, 1, 0))
    try:
        database = tune_tir(dense(), TARGET, str(tmp_path), 2, builder=builder, runner=stock, **QUICK)
    finally:
        stock.pool.shutdown()
    assert [seconds_of(record) < 1 for record in database.get_all_tuning_records()] == [True, True]


def test_tuning_and_measuring_again_on_a_farm(builder, tmp_path):
    log = tmp_path / "log.jsonl"
    with LocalFarm(1) as farm:
        config = ms.runner.RPCConfig(farm.host, farm.port, farm.key)
        with Runner(config, reference=dense(), log=log) as runner:
            tune_tir(dense(), TARGET, str(tmp_path), 4, builder=builder, runner=runner, **QUICK)
        again = cli_json("remeasure", log, "--top", 2, "--tracker", farm.address, "--key", farm.key)
    assert [trial.result.checked for trial in Log(log).trials()] == [True] * 4
    assert Log(log).best().confirmed
    assert [record["checked"] for record in again["workloads"][0]["records"]] == [True] * 2


def test_a_wrong_answer_is_an_error_and_futures_are_real(builder, tmp_path):
    inputs = built(builder, add().with_attr("global_symbol", "another_name"), multiply())
    inputs.append(ms.runner.RunnerInput(str(tmp_path / "gone.so"), "llvm", inputs[0].args_info))
    with Runner(reference=np.add) as runner:
        futures = runner.run(inputs)
        assert not futures[0].done()
        right, wrong, gone = (future.result() for future in futures)
    assert right.error_msg is None and 0 < seconds_of(right) < 1e-3
    assert wrong.run_secs is None and wrong.error_msg.startswith("WRONG_ANSWER")
    assert "cannot be read" in gone.error_msg


def test_an_evaluator_config_is_followed_and_answers_are_unchecked_without_a_reference(builder, tmp_path):
    config = ms.runner.EvaluatorConfig(number=2, repeat=3, min_repeat_ms=0, enable_cpu_cache_flush=True)
    with Runner(evaluator_config=config, log=tmp_path / "log.jsonl") as runner:
        results = outcomes(runner, built(builder, add(), multiply()))
    assert [len(result.run_secs) for result in results] == [3, 3]
    log = Log(tmp_path / "log.jsonl")
    assert len(log.workloads()) == 2
    for result in (trial.result for trial in log.trials()):
        assert (result.depth, result.calls, result.checked, bool(result.flush)) == ("fixed", 2, False, True)


def test_a_reference_that_fits_no_task_is_named(builder, tmp_path, caplog):
    with Runner(reference=add()) as runner:
        with pytest.raises(Exception, match="No reference is clearly that of the task"):
            tune_tir(dense(), TARGET, str(tmp_path), 1, builder=builder, runner=runner, **QUICK)
        with caplog.at_level(logging.WARNING, "tunefarm"):
            assert outcomes(runner, built(builder, dense()))[0].error_msg is None
    assert "are not checked" in caplog.text


def test_failed_builds_are_results_and_records(warm_compiler, tmp_path):
    with (
        Builder(timeout_sec=0.001, cache_dir=tmp_path) as hasty,
        Runner(log=tmp_path / "log.jsonl") as runner,
    ):
        database = tune_tir(dense(), TARGET, str(tmp_path), 2, builder=hasty, runner=runner, **QUICK)
    assert [seconds_of(record) for record in database.get_all_tuning_records()] == [1e10, 1e10]
    assert Log(tmp_path / "log.jsonl").summary().errors == {6: 2}


def test_artifacts_outlive_a_builder_that_was_dropped(warm_compiler):
    from tunefarm.metaschedule.builder import _outliving

    (given,) = built(Builder(), add())
    gc.collect()
    assert Note.found_beside(Path(given.artifact_path)).interface.outputs == (2,)
    _outliving.pop().close()


def test_cuda_is_built_without_a_gpu_and_the_runner_names_what_is_missing(builder):
    if not find_nvcc() or tvm.cuda().exist:
        pytest.skip("needs nvcc and no GPU")
    schedule = tvm.s_tir.Schedule(add())
    schedule.bind(schedule.get_loops(schedule.get_sblock("C"))[0], "threadIdx.x")
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    (result,) = builder.build([ms.builder.BuilderInput(schedule.mod, target)])
    assert result.error_msg is None
    given = ms.runner.RunnerInput(result.artifact_path, "cuda", ms.arg_info.ArgInfo.from_prim_func(add()))
    with Runner(reference=add()) as runner, pytest.raises(Exception, match="No GPU"):
        outcomes(runner, [given])


def test_a_closed_runner_says_so(builder):
    with Runner() as runner:
        pass
    with pytest.raises((TunefarmError, RuntimeError), match="has been closed"):
        outcomes(runner, built(builder, add()))


def test_the_sample_note_is_read():
    note = Note.found_beside(ROOT / "tests/python/samples/artifact-note-v1/kernel.so")
    (layout,) = note.interface.layouts
    assert layout.repack(np.arange(8).reshape(4, 2)).tolist() == [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]


@pytest.mark.parametrize(
    "options", [{"reference": 3}, {"reference": []}, {"timeout_sec": 0}, {"evaluator_config": {"number": 1}}]
)
def test_wrong_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Runner(**options)


def test_a_later_import_of_the_intrinsics_is_whole():
    script = """
import sys, types
from tunefarm.tvm_api.modules import ms
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.plug_ins import spare_unused_intrinsics
for slow in ("cuda", "rocm", "hexagon", "arm_cpu", "riscv_cpu"):
    sys.modules[f"tvm.s_tir.tensor_intrin.{slow}"] = types.ModuleType(slow)
spare_unused_intrinsics()
target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake", "num-cores": 1}
x = tvm.te.placeholder((4,))
function = tvm.te.create_prim_func([x, tvm.te.compute((4,), lambda i: x[i])])
ms.TuneContext(function, target=target, space_generator="post-order-apply")
assert "tvm.s_tir.tensor_intrin" not in sys.modules
import tvm.s_tir.tensor_intrin.x86
assert tvm.s_tir.TensorIntrin.get(tvm.s_tir.tensor_intrin.x86.VNNI_DOT_16x4_INTRIN)
assert tvm.s_tir.tensor_intrin.cuda and tvm.s_tir.tensor_intrin.hexagon
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
