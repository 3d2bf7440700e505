"""Whole models, through real workers, TVM and a real runner."""

import json
import runpy
import sys

import numpy as np
import pytest

from support import ROOT
from tunefarm import InputError, LocalRunner, Log, TunefarmError
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.task import load_task
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models import tuning
from tunefarm.models.end_to_end import latencies, maker_of
from tunefarm.models.parts import Choice
from tunefarm.models.results import Latency
from tunefarm.models.tuning import tune_model
from tunefarm.models.worker import load_network, tuned_library
from tunefarm.pool import ForkServer
from tunefarm.report.network import network_json, network_text
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.relax_import import relax

onnx = pytest.importorskip("onnx")
Graph = runpy.run_path(str(ROOT / "configs/models/write_models.py"))["Graph"]
TARGET = {"kind": "llvm", "num-cores": 1}


@pytest.fixture(scope="module", autouse=True)
def warm_compiler(nothing_left_behind):
    with ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT):
        yield


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    graph = Graph("batch", 128)
    x = "x"
    for _ in range(2):
        x = graph.node("Relu", graph.dense(x, 128, 128))
    path = tmp_path_factory.mktemp("model") / "layers.onnx"
    onnx.save(graph.model(x, "batch", 128), path)
    return path


@pytest.fixture(scope="module")
def network(layers):
    return load_network(str(layers), {"batch": 4}, TARGET, Toolchain())


def test_a_model_is_tuned_compiled_and_resumed(layers, tmp_path):
    options = {"sizes": {"batch": 32}, "log": tmp_path / "log.jsonl", "output": tmp_path / "layers.so"}
    result = tune_model(layers, trials=6, **options)
    (task,) = result.tasks
    assert (result.trials, task.weight, task.applied) == (6, 2, True)
    assert "Tuned schedules: 1 of 1 task" in network_text(result)
    summary = json.loads(json.dumps(network_json(result)))
    assert sum(summary["statuses"].values()) == sum(summary["errors"].values()) == summary["trials"]
    assert summary["best"]["seconds"] == result.best.seconds > 0

    x = np.random.default_rng(1).uniform(-1, 1, (32, 128)).astype("float32")
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(options["output"])), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(x)).numpy()
    weights = [onnx.numpy_helper.to_array(each) for each in onnx.load(layers).graph.initializer]
    for weight, bias in (weights[:2], weights[2:]):
        x = np.maximum(x @ weight + bias, 0)
    np.testing.assert_allclose(got, x, atol=1e-4)

    assert tune_model(layers, trials=7, **options).trials == 7
    assert len(list(Log(options["log"]).trials())) == 7


def test_a_relax_module_with_a_dynamic_shape_and_two_outputs(tmp_path):
    x = relax.Var("x", relax.TensorType([tvm.tirx.Var("rows", "int64"), 16], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            pair = builder.emit_output(relax.Tuple([relax.op.exp(x), relax.op.sum(x, axis=1)]))
        builder.emit_func_output(pair)
    with pytest.raises(InputError, match="dynamic dimensions: rows"):
        tune_model(builder.get())
    result = tune_model(
        builder.get(), sizes={"rows": 8}, trials=1, strategy="random", log=tmp_path / "log.jsonl"
    )
    assert (result.trials, len(result.tasks)) == (1, 2)
    assert all(task.applied or task.reason for task in result.tasks)
    # The log knows only one of the two tasks.
    assert tune_model(builder.get(), sizes={"rows": 16}, trials=1, warm_start=result.log).trials == 1


def test_a_model_that_tuning_made_slower_stays_untuned(layers, monkeypatch):
    timed = {"untuned": Latency(1, (0.9, 1.1)), "tuned": Latency(2, (1.9, 2.1))}
    monkeypatch.setattr(tuning, "latencies", lambda *_: timed)
    result = tune_model(layers, sizes={"batch": 32}, trials=4)
    assert result.speedup == 1
    assert [(task.applied, task.reason) for task in result.tasks] == [
        (False, "the model took 2.00 times as long")
    ]


def test_a_schedule_that_does_not_reach_the_model_is_an_error(network):
    (part,) = network.parts
    task = load_task(part.workload)
    config = task.space.sample(1, seed=0)[0]
    for choice in (Choice(("absent",), task.spec, config), Choice(part.names, task.spec, {})):
        with pytest.raises(TunefarmError, match=f"{choice.names[0]} was not applied"):
            tuned_library(network, [choice], Toolchain())


def test_wrong_outputs_are_an_error(network):
    makers = {"untuned": maker_of(network.library), "tuned": lambda: lambda x: [x]}
    with LocalRunner() as runner, pytest.raises(TunefarmError, match=r"tuned model failed.*is wrong at"):
        latencies(runner, network.problem, network.blobs, makers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "dynamic dimensions: batch.*--size batch=1"),
        ({"sizes": {"bach": 1}}, "Did you mean 'batch'"),
        ({"sizes": {"batch": 0}}, "whole number above zero"),
        ({"target": "cuda"}, "needs an llvm target"),
        ({"output": "model.onnx"}, r"must end in \.so"),
    ],
)
def test_wrong_options_are_named_and_leave_no_log(layers, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tune_model(layers, log=tmp_path / "log.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_wrong_models_are_named(tmp_path, monkeypatch):
    graph, path = Graph(4), tmp_path / "odd.onnx"
    with pytest.raises(InputError, match="no file"):
        tune_model(path)
    with pytest.raises(InputError, match="not int"):
        tune_model(3)
    path.write_text("this is not a model")
    with pytest.raises(InputError, match=r"Cannot read .* as an ONNX model"):
        tune_model(path)
    onnx.save(graph.model(graph.node("Frobnicate", "x"), 4), path)
    with pytest.raises(InputError, match=r"not supported.*Frobnicate"):
        tune_model(path)
    graph = Graph(4)
    onnx.save(graph.model(graph.node("Cast", graph.node("NonZero", "x"), to=1), 1, "found"), path)
    with pytest.raises(InputError, match="runs them in Python: nonzero"):
        tune_model(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"tunefarm\[onnx\]"):
        tune_model(path)
