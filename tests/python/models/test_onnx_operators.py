"""ONNX operators in forms that the onnx package's own tests leave out, against onnxruntime."""

import itertools
import re
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import check_operators
from importing_kit import assert_agree, assert_right, integers, normal, onnx, read, runnable, written
from tunefarm import InputError

F = np.float32
STEP = {"s": F(0.05), "z": np.uint8(128), "t": F(0.11), "u": np.uint8(100)}


def octets(*shape, dtype="uint8"):
    return integers(0, 256, *shape, dtype=dtype)


def test_a_seeded_sample_of_the_onnx_packages_own_tests():

    verdicts = list(check_operators.verdicts(check_operators.chosen(20, seed=1)))
    tally = Counter(outcome for _, outcome, _ in verdicts)
    assert tally["right"] >= 17, verdicts
    assert tally["right"] + tally["refused"] == 20, verdicts


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (9, "y = Slice <starts = [1, -3], ends = [100, -1], axes = [0, 3]> (x)"),
        (9, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect"> (x)'),
        (10, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 3.0> (x)"),
        (10, "y = Clip <min = -0.5, max = 0.25> (x)"),
        (9, "y, y2 = TopK <k = 2, axis = 1> (x)"),
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)'),
        (9, "y = Upsample(x, up)"),
        (8, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]> (x)"),
        (10, 'y = Resize(x, down) y2 = Resize <mode = "linear"> (x, up)'),
        (11, "a = Unsqueeze <axes = [0, -1]> (x) y = Squeeze <axes = [0]> (a)"),
        (11, "y, y2 = Split <split = [1, 2], axis = 1> (x)"),
        (11, "y = ReduceSum <axes = [1, -1]> (x) y2 = ReduceL2 <keepdims = 0> (x)"),
        (11, "y = Softmax(x) y2 = LogSoftmax <axis = 2> (x) y3 = Hardmax <axis = -3> (x)"),
        (11, "a = Softmax(c) b = LogSoftmax(c) h = Hardmax(c) y = Sum(x, a, b, h)"),
        (13, "a = Softmax <axis = 1> (c) y = Mul(x, a)"),
        (18, "y = GroupNormalization <num_groups = 1> (x, one, one)"),
        (13, "n = NonZero(up) y = Gather <axis = 2> (x, n)"),
    ],
)
def test_an_operator_follows_its_own_opset(tmp_path, opset, text):
    constants = {"c": normal(2, 3, 4, 5), "up": F([1, 1, 2, 3]), "down": F([1, 1, 0.6, 0.5]), "one": F([2])}
    assert_right(tmp_path, text, {"x": normal(2, 3, 4, 5)}, constants, opset)


@pytest.mark.parametrize(
    ("operator", "gates"), [("RNN", 1), ("GRU", 3), ("GRU linear_before_reset = 1,", 3), ("LSTM", 4)]
)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers_with_lengths_and_states(tmp_path, operator, gates, direction):
    (name, _, option), ways = operator.partition(" "), 1 + (direction == "bidirectional")
    inputs = {
        "x": normal(5, 3, 2),
        "n": np.int32([5, 2, 1]),
        "h": normal(ways, 3, 4),
        "c": normal(ways, 3, 4),
    }
    weights = {"w": normal(ways, 4 * gates, 2), "r": normal(ways, 4 * gates, 4), "b": normal(ways, 8 * gates)}
    ends = ("y, y2, y3", ", c, p") if name == "LSTM" else ("y, y2", "")
    option += f' hidden_size = 4, direction = "{direction}"'
    text = f"{ends[0]} = {name} <{option}> (x, w, r, b, n, h{ends[1]})"
    assert_right(tmp_path, text, inputs, weights | {"p": normal(ways, 12)})


windows = st.tuples(
    st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(0, 2)
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(windows, min_size=1, max_size=3),
    st.integers(1, 2),
    st.sampled_from(["pads", "SAME_UPPER", "shape"]),
)
def test_transposed_convolutions(tmp_path_factory, axes, groups, form):
    taps, strides, dilations, before, after = map(list, zip(*axes, strict=True))
    option = {
        "pads": f"pads = {before + after}, output_padding = {[each - 1 for each in strides]}",
        "SAME_UPPER": 'auto_pad = "SAME_UPPER"',
        "shape": f"output_shape = {[4 * s + (k - 1) * d + 1 - b for k, s, d, b, _ in axes]}",
    }[form]
    option += f", strides = {strides}, dilations = {dilations}, group = {groups}"
    text = f"y = ConvTranspose <{option}> (x, w, b)"
    constants = {"w": normal(4, 3, *taps), "b": normal(3 * groups)}
    assert_right(tmp_path_factory.mktemp("model"), text, {"x": normal(2, 4, *[5] * len(axes))}, constants)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(windows, min_size=1, max_size=2), st.integers(0, 1), st.integers(0, 1))
def test_pools_after_a_convolution(tmp_path_factory, axes, ceil_mode, counts_padding):
    taps, strides, dilations, before, after = map(list, zip(*axes, strict=True))
    assume(all(max(b, a) < k for k, _, _, b, a in axes))
    window = f"kernel_shape = {taps}, strides = {strides}, dilations = {dilations}"
    window += f", pads = {before + after}, ceil_mode = {ceil_mode}"
    text = f"""c = Conv(x, w) y, y2 = MaxPool <{window}> (c)
        y3 = AveragePool <{window}, count_include_pad = {counts_padding}> (c)"""
    inputs = {"x": normal(1, 2, *[9, 8][: len(axes)])}
    assert_right(tmp_path_factory.mktemp("model"), text, inputs, {"w": normal(3, 2, *[1] * len(axes))})


@pytest.mark.parametrize(
    "text",
    [
        'y = Einsum <equation = "bij,bkj,bi->kb"> (x, x, v) y2 = Einsum <equation = "...j,...j"> (x, x)',
        "y = Gemm <transA = 1, alpha = 0.5, beta = 2.0> (v, v, one)",
        "y = DFT(signal) y2 = DFT <onesided = 1> (signal, seven) y3 = DFT <inverse = 1> (y)",
        "y = STFT(signal, two, window)",
        'y = ScatterElements <axis = 1, reduction = "max"> (v, at, v)',
        "y = GatherND <batch_dims = 1> (x, at2)",
        "y = RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2> (image, boxes, zero)",
        "s = SplitToSequence <axis = 1> (x) t = SequenceErase(s) y = ConcatFromSequence <axis = 2> (t)",
        """y, y2 = Loop <body = b (int64 n, bool go, float[2, 3] p) => (bool on, float[2, 3] q, float[2, 3] r)
            { on = Identity(go) q = Mul(p, v) r = Neg(q) }> (seven, yes, v)""",
        """y = Loop <body = b (int64 n, bool go, float[2, 3] p) => (bool on, float[2, 3] q)
            { q = Add(p, p) top = ReduceL1 <keepdims = 0> (q) on = Less(top, cap) }> (seven, yes, v)""",
    ],
)
def test_less_common_forms(tmp_path, text):
    inputs = {"x": normal(2, 3, 4), "v": normal(2, 3), "signal": normal(2, 9, 1), "image": normal(1, 2, 6, 7)}
    constants = {
        "one": F(1),
        "two": 2,
        "seven": 7,
        "window": normal(4),
        "yes": True,
        "cap": F(20),
        "zero": [0, 0],
    }
    constants |= {
        "at": integers(-3, 3, 2, 3),
        "at2": integers(-3, 3, 2, 5, 1),
        "boxes": F([[0, 1, 5, 4], [-2, 2, 9, 3]]),
    }
    assert_right(tmp_path, text, inputs, constants)


FUSED = [
    "y = BiasGelu(x, g)",
    "y = FastGelu(x, g) y2 = QuickGelu(x) y3 = Gelu(x)",
    'y, "", "", y2 = SkipLayerNormalization(x, x, g, g)',
    'y, "", "", y2 = SkipSimplifiedLayerNormalization(x, x, g, g)',
    "y, y2 = EmbedLayerNormalization(ids, mask, table, table, table, g, g, mask)",
    "y = FusedMatMul <transB = 1, alpha = 0.5> (x, x)",
    'y = FusedConv <activation = "Clip", activation_params = [0.0, 1.0]> (past_k, bank)',
    "y = Attention <num_heads = 2> (x, w, b, lengths)",
    "y = Attention <num_heads = 2> (x, w, b, bounds)",
    "y = Attention <num_heads = 2, unidirectional = 1, scale = 0.3> (x, w, b, mask)",
    'y, y2 = Attention <num_heads = 2, unidirectional = 1> (x, w, b, "", past)',
    "y = MultiHeadAttention <num_heads = 2> (x, x, x, b, mask)",
    'y, y2, y3 = MultiHeadAttention <num_heads=2, unidirectional=1> (x, x, x, "", "", "", past_k, past_k)',
    "y = RotaryEmbedding(x, places, cos, sin)",
    "y = RotaryEmbedding <interleaved = 1> (past_k, first, cos, sin)",
    "y, y2, y3 = GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (x, k, k, no, no, lasts, four)",
    """y, y2, y3 = GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (x, k, k, no, no, padded, four, cos, sin)""",
    """y, y2, y3 = GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1,
        local_window_size = 2> (token, token_k, token_k, cache, cache, lasts, four, cos, sin)""",
]


@pytest.mark.parametrize("text", FUSED)
def test_onnxruntimes_fused_operators(tmp_path, text):
    inputs = {
        "x": normal(2, 4, 32),
        "k": normal(2, 4, 16),
        "token": normal(2, 1, 32),
        "token_k": normal(2, 1, 16),
    }
    inputs |= {"past": normal(2, 2, 2, 3, 16), "past_k": normal(2, 2, 3, 16), "cache": normal(2, 1, 3, 16)}
    inputs |= {"no": normal(2, 1, 0, 16), "places": integers(0, 8, 2, 4), "first": np.int64([2])}
    counts = {"ids": integers(0, 9, 2, 4), "mask": [[1, 1, 1, 1], [1, 1, 0, 0]], "lengths": [4, 2]}
    inputs |= {
        name: np.int32(each)
        for name, each in (counts | {"bounds": [4, 3, 0, 1], "lasts": [3, 3], "padded": [3, 1]}).items()
    }
    constants = {"g": normal(32), "w": normal(32, 96) / 5, "b": normal(96), "table": normal(9, 32)}
    constants |= {"cos": normal(8, 8), "sin": normal(8, 8), "four": np.int32(4), "bank": normal(3, 2, 1, 1)}
    assert_right(tmp_path, microsoft(text), inputs, constants)


def microsoft(text):

    return re.sub(r"(y\d*) = (?=[A-Z])", r"\1 = com.microsoft.", text)


@pytest.mark.parametrize(
    "text",
    [
        "y = QLinearAdd(q, s, z, q, t, u, t, z) y2 = QLinearMul(q, s, z, q, s, u, t, z)",
        "y = QLinearLeakyRelu <alpha = 0.2> (q, s, z, s, u) y2 = QLinearSigmoid(q, s, z, small, u)",
        "y = QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (q, s, z, t, u)",
        "y = QLinearGlobalAveragePool(q, s, z, small, u)",
        "y = QLinearSoftmax <opset = 13> (q, s, z, small, nil)",
        "y = QLinearConcat <axis = 1> (t, u, q, s, z, q, t, u)",
        "y = QGemm <transB = 1> (rows, s, z, w, scales, zeros, bias, big, u)",
        "y = QGemm(rows, s, z, w, s, zero)",
        'y = MatMulIntegerToFloat(rows, w, s, scales, z, "", shift)',
        "y = DynamicQuantizeMatMul(x, w, scales, zeros, shift)",
        'y = QAttention <num_heads = 2> (tokens, qkv, qkv_bias, small, small, "", z, zero)',
        'y, y2 = DynamicQuantizeLSTM <hidden_size = 8> (x, lw, lr, "", "", "", "", "", ls, lz, ls, lz)',
        "y = MatMulNBits <K = 32, N = 3, block_size = 16, bits = 4, accuracy_level = 4> (x, nibbles, blocks)",
        "y = MatMulNBits <K = 32, N = 3, block_size = 16, bits = 4> (x, nibbles, blocks, nibble_zeros)",
        "y = GatherBlockQuantized <block_size = 16> (table, at, blocks)",
        "y = GatherBlockQuantized <block_size = 16> (packed_table, at, blocks)",
    ],
)
def test_onnxruntimes_quantized_operators(tmp_path, text):
    inputs = {
        "q": octets(2, 4, 4, 6),
        "rows": octets(3, 32),
        "x": normal(3, 1, 32),
        "tokens": octets(1, 3, 32),
    }
    constants = STEP | {"small": F(1 / 256), "big": F(9), "nil": np.uint8(0), "zero": np.int8(0)}
    constants |= {
        "w": octets(32, 32, dtype="int8"),
        "scales": abs(normal(32)) / 20,
        "zeros": np.zeros(32, "int8"),
    }
    constants |= {"bias": integers(-99, 99, 32, dtype="int32"), "shift": normal(32), "qkv_bias": normal(96)}
    constants |= {
        "qkv": octets(32, 96, dtype="int8"),
        "lw": octets(1, 32, 32, dtype="int8"),
        "lr": octets(1, 8, 32, dtype="int8"),
    }
    constants |= {"ls": F([0.003]), "lz": np.int8([0]), "nibbles": octets(3, 2, 8), "nibble_zeros": octets(3)}
    constants |= {
        "blocks": normal(3, 2),
        "table": integers(-8, 8, 3, 32, dtype=ml_dtypes.int4),
        "packed_table": octets(3, 16),
    }
    assert_right(
        tmp_path, microsoft(text), inputs | {"at": np.int64([[2, -3]])}, constants, share=1e-4, steps=1
    )


@pytest.mark.parametrize(("kind", "axis"), list(itertools.product([ml_dtypes.int4, ml_dtypes.uint4], [0, 1])))
def test_four_bit_weights_in_blocks(tmp_path, kind, axis):
    blocks = (3, 20) if axis == 0 else (40, 2)
    constants = {
        "w": integers(0, 16, 40, 20, dtype=kind),
        "s": normal(*blocks),
        "z": integers(0, 8, *blocks, dtype=kind),
    }
    text = f"""d = DequantizeLinear <axis = {axis}, block_size = 16> (w, s, z) y = MatMul(x, d)
        q = QuantizeLinear(x, step, zero) y2 = DequantizeLinear(q, step, zero)"""
    assert_right(
        tmp_path, text, {"x": normal(2, 40)}, constants | {"step": F(0.1), "zero": np.asarray(3, kind)}
    )


def test_one_message_names_every_operator_that_is_refused(tmp_path):
    text = """[first] a = Frobnicate(x) b = Relu(a) [second] c = Frobnicate(b) [where] d = NonZero(c)
        [noise] e = RandomNormalLike(x) [fold] f = Reshape(x, shape) [odd] g = Relu <slope = 2> (x)
        [pair] h = Add(x, three) y = Sum(d, e, f, g, h) [unused] i = Frobnicate(x)"""
    with pytest.raises(InputError) as refusal:
        read(written(tmp_path, text, {"x": normal(4), "shape": np.int64([4]), "three": normal(3)}), tmp_path)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  Frobnicate ('first', 'second'): there is no converter for it.",
        "  NonZero ('where'): the shape of its result depends on data.",
        "  RandomNormalLike ('noise'): its results are random, so they could not be checked.",
        "  Reshape ('fold'): its shape would be known only at run time.",
        "  Relu ('odd'): it has the attribute 'slope'.",
        "  Add ('pair'): it needs the extents 4 and 3 to be equal.",
    ]


def test_a_models_own_functions_are_expanded_with_their_attributes(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18, "own": 1]> g (float[3] x) => (float[3] y)
        { a = own.Leak <slope = 0.5> (x) y = own.Leak(a) }
        <domain: "own", opset_import: ["": 18]> Leak <slope: float = 0.1> (p) => (q)
        { q = LeakyRelu <alpha: float = @slope> (p) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    (y,) = runnable(read(path, tmp_path), tmp_path)(F([-1, 0, 2]))
    np.testing.assert_allclose(y, [-0.05, 0, 2], 1e-6)


def test_shape_arithmetic_stays_symbolic_and_a_masks_length_is_derived(tmp_path):
    text = """all = Concat <axis = 1> (past, x) s = Shape(all) n = Gather(s, one) m = Size(past)
        from = Div(m, four)
        r = Range(from, n, one) y = Gather(table, r) masked = Mul(all, mask) rows = Unsqueeze(n, first)
        flat = Concat <axis = 0> (rows, rest) y2 = Reshape(masked, flat) y3 = Slice(y2, rest, end, first)"""

    def inputs(past, new):
        return {"x": normal(1, new, 4), "past": normal(1, past, 4), "mask": normal(1, past + new, 1)}

    shapes = {"x": [1, "new", 4], "past": [1, "past", 4], "mask": [1, "past + 1", 1]}
    constants = {"one": 1, "four": 4, "first": [0], "rest": [-1], "end": [2**63 - 1], "table": normal(9, 2)}
    path = written(tmp_path, text, inputs(1, 1), constants, shapes=shapes)
    model = read(path, tmp_path, new=range(1, 5), past=range(7))
    assert str(model.graph.inputs[2].shape[1]) == "new + past"
    run = runnable(model, tmp_path, compile=True)
    for arrays in (inputs(0, 1), inputs(5, 4)):
        assert_agree(run(arrays), model.reference.run(*arrays.values()))
    with pytest.raises(InputError, match="an index outside -9 to 8"):
        run(inputs(6, 4))
