"""LocalBuilder, LocalRunner and RPCRunner as a script written for TVM's uses them."""

import inspect
import logging
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from tunefarm import LocalFarm
from tunefarm.metaschedule import LocalBuilder, LocalRunner, RPCRunner
from tunefarm.pool import Worker
from tunefarm.tvm_api import stock_hooks
from tunefarm.tvm_api.modules import ms, tvm

TARGET = tvm.target.Target("llvm")
TWICE = ms.runner.EvaluatorConfig(number=1, repeat=2, min_repeat_ms=0)
SHAPES = [ms.arg_info.TensorInfo("float32", (64,))] * 2


def doubling(name="main"):
    x = tvm.te.placeholder((64,))
    function = tvm.te.create_prim_func([x, tvm.te.compute((64,), lambda i: 2 * x[i])])
    return tvm.IRModule({name: function.with_attr("global_symbol", name)})


def build(builder, *modules):
    return builder.build([ms.builder.BuilderInput(each, TARGET) for each in modules])


def run(runner, path, device="cpu"):
    return runner.run([ms.runner.RunnerInput(path, device, SHAPES)])[0].result()


@pytest.fixture(scope="module", autouse=True)
def warm_hooks(warm_compiler):
    with Worker(preload=[stock_hooks.__name__]) as worker:
        worker.start()
        yield


@pytest.fixture(scope="module")
def artifact():
    with LocalBuilder() as builder:
        (result,) = build(builder, doubling())
    yield result.artifact_path
    shutil.rmtree(Path(result.artifact_path).parent)


@pytest.fixture(scope="module")
def farm():
    with LocalFarm(1) as farm:
        yield ms.runner.RPCConfig(farm.host, farm.port, farm.key, session_timeout_sec=60)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (LocalBuilder, ms.builder.LocalBuilder),
        (LocalRunner, ms.runner.LocalRunner),
        (RPCRunner, ms.runner.RPCRunner),
    ],
)
def test_the_constructors_take_what_tvms_take(ours, theirs):
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls._cls).parameters.values()]

    assert arguments(ours) == arguments(theirs)


def test_an_artifact_is_alone_in_its_folder_and_tvm_can_call_it():
    with LocalBuilder(max_workers=2) as builder:
        results = build(builder, doubling(), doubling("double"))
    for result in results:
        assert result.error_msg is None
        x = tvm.runtime.tensor(np.ones(64, "float32"))
        y = tvm.runtime.empty((64,))
        library = tvm.runtime.load_module(result.artifact_path)
        library[library.entry_name](x, y)
        assert (y.numpy() == 2).all()
        os.remove(result.artifact_path)
        os.rmdir(os.path.dirname(result.artifact_path))


def test_build_hooks_by_name_or_value_and_their_failures():
    def register():
        import tvm

        @tvm.register_global_func("tests.build")
        def by_name(module, target, params):
            names = [each.name_hint for each in module.get_global_vars()]
            if names == ["slow"]:
                time.sleep(60)
            if names == ["broken"]:
                raise KeyError("no such kernel")
            return tvm.tirx.build(module, target)

    def export(library):
        import tempfile

        path = os.path.join(tempfile.mkdtemp(), "mine.ll")
        Path(path).write_text(library.inspect_source())
        return path

    with LocalBuilder(f_build="tests.build", f_export=export, initializer=register) as builder:
        good, broken = build(builder, doubling(), doubling("broken"))
    with LocalBuilder(f_build="tests.build", initializer=register, timeout_sec=0.2) as builder:
        (slow,) = build(builder, doubling("slow"))
    assert "define" in Path(good.artifact_path).read_text()
    shutil.rmtree(Path(good.artifact_path).parent)
    assert broken.error_msg.startswith("LocalBuilder: An exception occurred\n")
    assert broken.artifact_path is None and "no such kernel" in broken.error_msg
    assert slow.error_msg == "LocalBuilder: Timeout, killed after 0.2 seconds"


def test_a_hook_of_unknown_name_is_refused_at_once(farm):
    for make in (
        lambda: LocalBuilder(f_export="nowhere"),
        lambda: LocalRunner(f_cleanup="nowhere"),
        lambda: RPCRunner(farm, f_upload_module="nowhere"),
    ):
        with pytest.raises(ValueError, match="'nowhere' is not registered"):
            make()
    with pytest.raises(ValueError, match="TVM_TRACKER_HOST"):
        RPCRunner()


def test_a_local_run_is_done_when_it_returns(artifact):
    with LocalRunner(evaluator_config=TWICE) as runner:
        (future,) = runner.run([ms.runner.RunnerInput(artifact, "llvm", SHAPES)])
        assert future.done() and len(future.result().run_secs) == 2
        assert run(runner, "gone.so").error_msg.startswith("LocalRunner: An exception occurred\n")


def test_local_hooks_get_tvms_arguments(artifact, tmp_path):
    def allocate(device, shapes, repeat):
        import numpy
        import tvm

        return [
            [tvm.runtime.tensor(numpy.full(list(shape), 3, dtype), device) for _, dtype, shape in shapes]
        ] * repeat

    def evaluate(library, device, config, repeated):
        library["main"](*repeated[0])
        return [float(repeated[0][1].numpy()[0]), float(len(repeated)), float(config.number)]

    hooks = {"f_alloc_argument": allocate, "f_run_evaluator": evaluate}
    with LocalRunner(alloc_repeat=2, f_cleanup=(tmp_path / "cleaned").touch, **hooks) as runner:
        assert [each.value for each in run(runner, artifact).run_secs] == [6, 2, 3]
    assert (tmp_path / "cleaned").exists()
    with LocalRunner(0.2, f_alloc_argument=lambda *_: time.sleep(60)) as runner:
        assert run(runner, artifact).error_msg == "LocalRunner: Timeout, killed after 0.2 seconds\n"


def test_a_farm_with_and_without_hooks(artifact, farm, tmp_path):
    def connect(config):
        (tmp_path / config.tracker_key).touch()
        return config.connect_server()

    with RPCRunner(farm, TWICE) as runner:
        assert len(run(runner, artifact).run_secs) == 2
    with RPCRunner(farm, TWICE, alloc_repeat=2, f_create_session=connect) as runner:
        result = run(runner, artifact)
    assert result.error_msg is None and len(result.run_secs) == 4
    assert (tmp_path / farm.tracker_key).exists()
    with RPCRunner(farm, f_create_session=lambda config: 1 / 0) as runner:
        assert run(runner, artifact).error_msg == "RPCRunner: An exception occurred\ndivision by zero"


def test_tvms_loop_takes_them(tmp_path):
    logging.getLogger("tvm.s_tir.meta_schedule").handlers.clear()  # TVM's set-up fails on pytest's.
    target, options = {"kind": "llvm", "num-cores": 1}, {"strategy": "replay-trace", "cost_model": "random"}
    with LocalBuilder() as builder, LocalRunner() as runner:
        database = ms.tune_tir(
            doubling(), target, str(tmp_path), 2, builder=builder, runner=runner, **options
        )
    assert [0 < float(each.run_secs[0]) < 1e-3 for each in database.get_all_tuning_records()] == [True] * 2
