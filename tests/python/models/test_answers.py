"""Compiled models at the edges: indices, NaN and infinities, 16-bit sums, and rewrites that overflow."""

import numpy as np
import pytest

from importing_kit import assert_agree, assert_right, normal, read, runnable, written
from tunefarm import InputError

F, NAN, INF = np.float32, np.nan, np.inf
ODD = F([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -2.5, 3e38, -3e38, 1e-30, 100, -100, 88.5, 1e-4, -1e-4])


def test_an_index_counts_from_the_end_and_one_beyond_its_table_is_an_error(tmp_path):
    text = """[rows] y = Gather(t, a) [elements] y2 = GatherElements(t, b)
        c2 = Unsqueeze(c, last) [points] y3 = GatherND(t, c2)
        d2 = Unsqueeze(d, last) [writes] y4 = ScatterND(t, d2, new)
        [puts] y5 = ScatterElements(t, e, new)
        y6 = If(taken) <then_branch = p () => (float[1] r) { [branch] r = Gather(t, f) },
                        else_branch = q () => (float[1] s) { s = Identity(new) }>"""
    inputs = {
        "t": np.arange(10, 18, dtype=F),
        **{name: np.int64([-2]) for name in "abcdef"},
        "taken": np.bool_(True),
    }
    model = read(written(tmp_path, text, inputs, {"last": [-1], "new": F([5])}), tmp_path)
    run = runnable(model, tmp_path, compile=True)
    assert_agree(run(inputs), model.reference.run(*map(np.asarray, inputs.values())))
    assert run(inputs)[0] == 16
    for name, node in zip("abcdef", ["rows", "elements", "points", "writes", "puts", "branch"], strict=True):
        for index in (8, -9, 1 << 40, -(1 << 63)):
            with pytest.raises(InputError, match=f"'{node}'.* an index outside -8 to 7"):
                run(inputs | {name: np.int64([index])})
    assert run(inputs | {"f": np.int64([8]), "taken": False})[5] == 5


def test_an_integer_division_never_traps(tmp_path):
    inputs = {"a": np.int32([-(2**31), -7, 7]), "b": np.int32([-1, 2, -2])}
    run = runnable(
        read(written(tmp_path, "y = Div(a, b) y2 = Mod(a, b)", inputs), tmp_path), tmp_path, compile=True
    )
    assert np.array_equal(run(inputs), [[-(2**31), -3, -3], [0, 1, -1]])
    with pytest.raises(InputError, match="divisor of 0"):
        run(inputs | {"b": np.int32([1, 0, 1])})


def each_row(folder, operators, inputs, constants, share=1e-5):
    """The operators' results side by side, since a kernel for each would take long to compile."""
    text = " ".join(f"r{n} = {each} f{n} = Cast <to = 1> (r{n})" for n, each in enumerate(operators))
    text += f" y = Concat <axis = 0> ({', '.join(f'f{n}' for n in range(len(operators)))})"
    model = read(written(folder, text, inputs, constants), folder)
    got, wanted = (
        run(*inputs.values())[0].reshape(len(operators), -1)
        for run in (runnable(model, folder, compile=True), model.reference.run)
    )
    differing = [
        f"{name}: {own[wrong]} for {right[wrong]}"
        for name, own, right in zip(operators, got, wanted, strict=True)
        if (wrong := ~np.isclose(own, right, share, 1e-6, equal_nan=True)).any()
    ]
    assert not differing, "\n".join(differing)


def test_nan_and_infinities_pass_through_functions(tmp_path):
    names = "Relu LeakyRelu ThresholdedRelu Elu Selu Celu Softplus Softsign HardSigmoid"
    names += " HardSwish Sigmoid Tanh Erf Gelu Mish Sign Abs Neg Exp Log Sqrt"
    names += " Reciprocal Floor Round IsNaN IsInf Shrink Atan Sinh Asinh"
    operators = [f"{name}(x)" for name in names.split()]
    operators += [
        "Clip(x, zero, six)",
        "Max(zero, x)",
        "Min(x, six)",
        "PRelu(x, half)",
        "Mul(x, zero)",
        "Sub(x, x)",
        "Div(x, x)",
    ]
    operators += [
        "IsInf <detect_negative = 0> (x)",
        "Cast <to = 9> (x)",
        "Pow(x, half)",
        "Pow(x, six)",
        "Div(x, zero)",
        "Equal(x, x)",
        "LessOrEqual(x, x)",
    ]
    each_row(tmp_path, operators, {"x": ODD}, {"zero": F(0), "six": F(6), "half": F(0.5)})


def test_nan_and_infinities_pass_through_pairs(tmp_path):
    a, b = (each.ravel() for each in np.meshgrid(ODD, ODD))
    operators = [f"{name}(a, b)" for name in ("Max", "Min", "Equal", "Less", "GreaterOrEqual", "Pow", "Div")]
    each_row(tmp_path, operators, {"a": a, "b": b}, {})
    assert_right(
        tmp_path,
        "l = Less(a, b) y = Not(l) e = Equal(a, b) y2 = Not(e) s = Add(a, b) y3 = Sub(s, b)",
        {"a": a, "b": b},
        compile=True,
    )


def test_a_maximum_of_many_is_nan_if_one_is_and_minus_infinity_if_all_are(tmp_path):
    x = normal(1, 1, 4, 20)
    x[..., 0, 13], x[..., 1, :], x[..., 2, :] = NAN, -INF, INF
    text = "y = ReduceMax(x, last) y2 = ReduceMin(x, last)"
    text += " y3 = MaxPool <kernel_shape = [1, 20]> (x) y4 = Softmax(x) y5 = ArgMax <axis = 3> (x)"
    got = runnable(read(written(tmp_path, text, {"x": x}, {"last": [-1]}), tmp_path), tmp_path, compile=True)(
        x
    )
    top = x.max(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        softmax = np.exp(x - top) / np.exp(x - top).sum(-1, keepdims=True)
    assert_agree(got, [top, x.min(-1, keepdims=True), top, softmax, x.argmax(-1, keepdims=True)])


@pytest.mark.parametrize(
    "text", ["y = ConvTranspose <strides = [2, 2]> (x, w)", "y = Conv <pads = [1, 1, 1, 1]> (x, w)"]
)
def test_a_nan_spoils_only_the_windows_that_hold_it(tmp_path, text):
    x = normal(1, 64, 16, 16)
    x[0, 0, 4, 4], x[0, 1, 11, 11] = NAN, INF
    assert_right(tmp_path, text, {"x": x}, {"w": normal(64, 64, 3, 3)}, compile=True, share=1e-4)


def test_sums_and_statistics_of_16_bit_floats_are_made_in_float32(tmp_path):
    x = np.random.default_rng(0).uniform(0, 600, (1, 2, 32, 32)).astype("float16")
    text = """y = GlobalAveragePool(x) y2 = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (x)
        y3 = InstanceNormalization(x, two, two) y4 = ReduceL2(x, last) y5 = CumSum(x, axis)
        square = Mul(x, x) mean = ReduceMean(square, last) y6 = Sqrt(mean) y7 = MatMul(x, w)"""
    constants = {
        "two": np.float16([2, 2]),
        "last": [-1],
        "axis": 3,
        "w": np.float16(np.repeat([[99], [-99]], 16, 0) / 8),
    }
    assert_right(tmp_path, text, {"x": x}, constants, compile=True, share=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "a = Sub(x, mean) b = Div(a, spread) y = Add(b, tenth)",
        "p = MatMul(x, same) a = Sub(p, mean) b = Div(a, spread) y = Add(b, tenth)",
        "y = BatchNormalization(x, ones, ones, means, ones)",
        "p = MatMul(x, tiny) a = Mul(p, huge) y = Mul(a, huge)",
    ],
)
def test_no_rewrite_cancels_or_overflows(tmp_path, text):
    constants = {
        "mean": F(1234567),
        "spread": F(0.7),
        "tenth": F(0.1),
        "same": np.eye(4, dtype=F),
        "ones": np.ones(4, F),
    }
    constants |= {"means": np.full(4, 1234567, F), "tiny": np.eye(4, dtype=F), "huge": F(1e25)}
    x = F(1e-30 if "huge" in text else 1234567) * (1 + np.arange(8, dtype=F).reshape(2, 4) / 2**23)
    assert_right(tmp_path, text, {"x": x}, constants)


def test_a_sum_of_dequantized_products_stays_in_floats_if_it_could_leave_int32(tmp_path):
    text = "a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b)"
    for terms in (60_000, 70_000):
        inputs, constants = (
            {"x": np.full((1, terms), 255, "uint8")},
            {"s": F(0.01), "w": np.full((terms, 2), 127, "int8")},
        )
        assert_right(tmp_path, text, inputs, constants, share=1e-3)


def test_large_16_bit_weights_stay_16_bit_in_the_library(tmp_path):
    weights = normal(1024, 1040, dtype="float16") / 32
    assert_right(
        tmp_path,
        "y = MatMul(x, w)",
        {"x": normal(3, 1024, dtype="float16")},
        {"w": weights},
        compile=True,
        share=1e-3,
    )
    assert (tmp_path / "model.so").stat().st_size < 1.2 * weights.nbytes
