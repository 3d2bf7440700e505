"""Relax modules, imported and compared with TVM's plain loops."""

import numpy as np
import pytest

from importing_kit import assert_agree, integers, normal, read, runnable
from tunefarm import InputError
from tunefarm.tvm_api.relax_reading import relax, tvm

op, const = relax.op, relax.const


def module_of(function, **arrays):
    given = [relax.Var(name, relax.TensorType(each.shape, each.dtype.name)) for name, each in arrays.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", given):
        builder.emit_func_output(
            builder.emit(relax.Tuple([builder.emit(n) for n in function(builder, *given)]))
        )
    return builder.get()


def assert_right(folder, function, *, compile=False, **arrays):
    model = read(module_of(function, **arrays), folder)
    run = runnable(model, folder, compile=compile)
    assert_agree(run(*arrays.values()), model.reference.run(*arrays.values()), 1e-4)
    return run


def test_operators_that_the_graph_has(tmp_path):
    def results(_, x, at):
        y = op.nn.conv2d(
            x, const(normal(3, 3, 2, 4)), padding=[1, 0], data_layout="NHWC", kernel_layout="HWIO"
        )
        scale = const(normal(2))
        return [
            op.nn.max_pool2d(op.nn.relu(y), 2, 2, layout="NHWC"),
            op.nn.avg_pool2d(op.clip(x, -0.5, 0.5), 2, padding=1),
            op.nn.layer_norm(op.nn.gelu(x), scale, scale, axes=-1),
            op.split(op.permute_dims(x), 2)[1],
            op.variance(op.nn.pad(x, [0, 0, 1, 0, 0, 2, 0, 0], pad_value=1.0), [1]),
            op.topk(x, 2, axis=1, ret_type="indices"),
            op.matmul(op.cumsum(x, 1), scale),
            op.take(x, at, axis=2),
            op.scatter_nd(op.reshape(x, [5, 10]), op.reshape(at, [2, 1]), const(normal(2, 10))),
        ]

    arrays = {"x": normal(1, 5, 5, 2), "at": integers(0, 5, 2)}
    run = assert_right(tmp_path, results, **arrays)
    with pytest.raises(InputError, match="an index outside -5 to 4"):
        run(arrays["x"], np.int64([0, 5]))


def test_other_operators_and_the_modules_own_functions_are_left_to_tvm(tmp_path):
    def results(builder, x):
        def pair(a):
            return [a * 2, a * 3]

        twice = builder.emit_te(lambda a, b: tvm.te.compute(a.shape, lambda *at: a(*at) + b(*at)), x, x)
        return [op.flip(twice, 1), builder.emit_te(pair, x)[1], builder.emit_te(tvm.topi.exp, x)]

    assert_right(tmp_path, results, compile=True, x=normal(3, 4))


def test_a_shape_that_depends_on_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="unique: it"):
        read(module_of(lambda _, x: [op.unique(x)], x=normal(4)), tmp_path)
