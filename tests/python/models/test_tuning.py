"""Whole models, through real workers, TVM and a real runner."""

import json
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest

from support import ROOT
from tunefarm import InputError, LocalFarm, LocalRunner, Log, RPCRunner, TunefarmError, load_model, tune_model
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models import libraries
from tunefarm.models.end_to_end import maker_of, require_working
from tunefarm.models.results import Latency
from tunefarm.models.searching import ModelSearch
from tunefarm.models.sources import source_of
from tunefarm.models.worker import CompilerProcess
from tunefarm.report.network import network_json, network_text
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.relax_graph import relax

onnx = pytest.importorskip("onnx")
Graph = runpy.run_path(str(ROOT / "configs/models/write_models.py"))["Graph"]
TARGET = {"kind": "llvm", "num-cores": 1}
pytestmark = pytest.mark.usefixtures("warm_compiler")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    graph = Graph("batch", 128)
    x = "x"
    for _ in range(2):
        x = graph.node("Relu", graph.dense(x, 128, 128))
    path = tmp_path_factory.mktemp("model") / "layers.onnx"
    onnx.save(graph.model(x, "batch", 128), path)
    return path


def test_a_model_is_tuned_compiled_and_resumed(layers, tmp_path):
    options = {"sizes": {"batch": 32}, "log": tmp_path / "log.jsonl", "output": tmp_path / "layers.so"}
    options["log"].touch()  # As an early interrupt leaves it.
    result = tune_model(layers, trials=3, **options)
    (task,) = result.tasks
    assert (result.trials, task.weight, task.tuning.errors) == (3, 2, {0: 3})
    assert task.tuning.best.checked
    assert "100.0%" in network_text(result)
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

    assert tune_model(layers, trials=4, **options).trials == 4
    assert len(list(Log(options["log"]).trials())) == 4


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
    assert result.reference == "TVM's plain loops"
    # The log knows only one of the two tasks.
    assert tune_model(builder.get(), sizes={"rows": 16}, trials=1, warm_start=result.log).trials == 1


def test_a_model_is_tuned_on_a_farm_and_checked_on_the_users_inputs(layers, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.ones((3, 128), "float32"))
    with LocalFarm(1) as farm, RPCRunner(farm.key, farm.host, farm.port) as runner:
        result = tune_model(
            layers, tmp_path / "inputs.npz", trials=1, runner=runner, output=tmp_path / "a.so"
        )
    assert result.errors == {0: 1}
    assert load_model(result.output).inputs == {"x": ("float32", (3, 128))}


def test_a_model_that_tuning_made_slower_stays_untuned(layers, monkeypatch):
    def finish(search):
        tasks, _ = finished(search)
        return [replace(each, applied=True) for each in tasks], {tasks[0].name: {"generator": 1, "tile": 1}}

    finished = ModelSearch.finish
    monkeypatch.setattr(ModelSearch, "finish", finish)
    monkeypatch.setattr(libraries.Libraries, "_raced", lambda self, winners, *_: (winners, {}))
    timed = {"untuned": Latency(1, (0.9, 1.1)), "tuned": Latency(2, (1.9, 2.1))}
    monkeypatch.setattr(libraries, "latencies", lambda *_: timed)
    result = tune_model(layers, sizes={"batch": 32}, trials=0)
    assert result.speedup == 1
    assert [(task.applied, task.reason) for task in result.tasks] == [
        (False, "the model took 2.00 times as long")
    ]


def embedding(path, wrong=None):
    """Tokens, their types and a mask, as in BERT. `wrong` is the number of a weight to replace."""
    graph = Graph()
    words, kinds = graph.weight(50, 16, fan_in=1), graph.weight(2, 16, fan_in=1)
    x = graph.node("Add", graph.node("Gather", words, "ids"), graph.node("Gather", kinds, "types"))
    mask = graph.node("Unsqueeze", graph.node("Cast", "mask", to=1), graph.constant([2], "int64"))
    model = graph.model(graph.node("Mul", graph.dense(x, 16, 16), mask), 1, 8, 16)
    del model.graph.input[:]
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(n, 7, [1, 8]) for n in ("ids", "types", "mask")
    )
    if wrong is not None:
        weight = model.graph.initializer[wrong]
        values = onnx.numpy_helper.to_array(weight).copy()
        values[1:] *= 1.05  # Inputs of zeros would read only the first row.
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    onnx.save(model, path)
    return path


def test_one_wrong_weight_fails_the_check(tmp_path):
    def compiled(wrong):
        with CompilerProcess(Toolchain(), tmp_path) as compiler:
            source = source_of(embedding(tmp_path / "model.onnx", wrong), None, {}, tmp_path)
            compiler.load(source, TARGET)
            library = compiler.build({}, tmp_path / f"{wrong}.so")
            return library, compiler.failure(tmp_path / "None.so", {}), compiler.cases(library, {})[0][1]

    library, failure, _ = compiled(None)
    assert not failure
    with LocalRunner() as runner:
        for wrong in (0, 1, 3):
            _, failure, cases = compiled(wrong)
            assert "Output 0 is wrong at" in failure
            with pytest.raises(TunefarmError, match=r"wrong model failed.*is wrong at"):
                require_working(runner, cases, "wrong", maker_of(library, runner))

    model, ids = load_model(library), np.zeros((1, 8), "int64")
    (first,) = model(ids=ids, types=ids, mask=ids + 1)
    assert first.any()
    assert not model({"ids": ids, "types": ids, "mask": ids})[0].any()
    assert np.array_equal(first, model(ids, ids, mask=ids + 1)[0])
    for inputs, message in [
        ({"idz": ids}, "Did you mean 'ids'"),
        ({"ids": ids}, "missing: types, mask"),
        ({"ids": ids[0], "types": ids, "mask": ids}, r"'ids' must be .*\[1, 8\], not int64\[8\]"),
        ({"ids": ids, "types": ids, "mask": ids * 1.0}, r"'mask' must be .*int64\[1, 8\], not float64"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**inputs)
    with pytest.raises(InputError, match="no shared library"):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "dynamic dimensions: batch.*--size batch=1..16"),
        ({"sizes": {"bach": 1}}, "Did you mean 'batch'"),
        ({"sizes": {"batch": -1}}, "whole number"),
        ({"sizes": {"batch": range(4, 1)}}, "rising range"),
        (
            {"sizes": {"batch": range(1, 4)}, "example_inputs": [np.zeros((4, 128), "float32")]},
            "batch=4, outside",
        ),
        ({"example_inputs": __file__}, "Cannot read the inputs.*numpy.savez"),
        ({"example_inputs": {"x": np.zeros((2, 128))}}, "'x' takes float32, not float64"),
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
    with pytest.raises(InputError, match=r"not supported:\s*Frobnicate"):
        tune_model(path)
    graph = Graph(4)
    onnx.save(graph.model(graph.node("Cast", graph.node("NonZero", "x"), to=1), 1, "found"), path)
    with pytest.raises(InputError, match="NonZero"):
        tune_model(path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"tunefarm\[onnx\]"):
        tune_model(path)


def test_the_race_inside_the_model_decides_among_a_tasks_contenders(layers, monkeypatch):
    """The first is slower there, and the fastest fails its check."""
    contenders = [{"generator": 1, "tile": 1}, {"generator": 1, "tile": 2}, {"generator": 1, "depth": 50}]
    seconds = iter([1.1, 0.5, 0.9])

    def profiles(network, paths, _):
        return [{network.parts[0].name: next(seconds) if at else 1.0} for at in range(len(paths))]

    monkeypatch.setattr(libraries, "profiles", profiles)
    monkeypatch.setattr(libraries, "_slowdown", lambda _: None)
    monkeypatch.setattr(ModelSearch, "runners_up", lambda self: {self._parts[0].name: contenders})
    monkeypatch.setattr(ModelSearch, "objection", lambda _, __, config: "wrong" * (config == contenders[1]))
    (task,) = tune_model(layers, sizes={"batch": 32}, trials=0).tasks
    assert (task.applied, task.config, task.profiled_seconds) == (True, contenders[2], 0.9)
