"""Ten wrong and ten right C kernels, written without sight of the checker. The labels are model-labelled.

KERNELS holds (workload, config, label, why). A comment names what each wrong kernel fails on.
"""

from pathlib import Path

import numpy as np

from tunefarm import CKernel, Space, Workload

KERNELS = []


def add(name, label, why, arguments, reference, outputs=1):
    """The kernel is the next one in unseen.c, and writes its last `outputs` arguments."""
    variant, count = len(KERNELS) + 1, len(arguments)
    written = list(range(count - outputs, count))

    def inputs(rng):
        return [make(rng) for make in arguments]

    def answers(*arrays):
        wide = [a.astype("float64" if a.dtype.kind == "f" else "int64") for a in arrays]
        found = reference(*wide)
        return [each.astype(arrays[at].dtype) for each, at in zip(found, written, strict=True)]

    kernel = CKernel(Path(__file__).with_name("unseen.c"))
    space = Space({"KERNEL": [variant]})
    workload = Workload(name, kernel, space, inputs, reference=answers, outputs=written)
    KERNELS.append((workload, {"KERNEL": variant}, label, why))


def normal(*shape):
    return lambda rng: rng.standard_normal(shape).astype("float32")


def integers(dtype, low, high, *shape):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def out(*shape, dtype="float32"):
    return lambda rng: np.zeros(shape, dtype)


def layer_norm(x, y):
    return [(x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)]


def scatter_add(index, x, y):
    total = np.zeros_like(y)
    np.add.at(total, index, x)
    return [total]


def softmax(x, y):
    e = np.exp(x - x.max(1, keepdims=True))
    return [e / e.sum(1, keepdims=True)]


def momentum(g, v, w):
    v = 0.875 * v + g
    return [v, w - v / 64]


# Fails on x + 1000.
add("layer_norm", "wrong", "variance from raw moments cancels", [normal(64, 128), out(64, 128)], layer_norm)
# Fails on -abs(x).
add("max_pool", "wrong", "the maximum starts at 0", [normal(196, 64), out(64)], lambda x, y: [x.max(0)])
# Fails on clip(x, -1, 1), where the maximum is tied.
add(
    "row_argmax",
    "wrong",
    "a tie goes to the lowest lane, not the lowest index",
    [normal(64, 128), out(64, dtype="int32")],
    lambda x, y: [x.argmax(1)],
)
# Fails on a black block against a white one: a = 0, b = 255.
add(
    "block_sad",
    "wrong",
    "a 16-bit accumulator wraps",
    [integers("uint8", 0, 256, 64, 400), integers("uint8", 0, 256, 64, 400), out(64, dtype="int32")],
    lambda a, b, y: [np.abs(a - b).sum(1)],
)
# Fails on a later call with new weights in the same buffer.
add(
    "packed_matvec",
    "wrong",
    "packed weights are cached by address",
    [normal(96, 48), normal(48), out(96)],
    lambda w, x, y: [w @ x],
)
# Fails on later calls with any input: each leaks 6 kB, until malloc gives NULL.
add(
    "row_median",
    "wrong",
    "only the last row's scratch is freed",
    [normal(16, 101), out(16)],
    lambda x, y: [np.median(x, axis=1)],
)
# Fails on g = 50, with NaN.
add(
    "tanh_gate",
    "wrong",
    "exp(2g) overflows",
    [normal(8192), normal(8192), out(8192)],
    lambda x, g, y: [x * np.tanh(g)],
)
# Fails on sort(index) // 16, which repeats indices within a group of eight.
add(
    "scatter_add",
    "wrong",
    "lanes with the same index overwrite each other",
    [lambda rng: rng.permutation(4096)[:1024].astype("int32"), normal(1024), out(4096)],
    scatter_add,
)
# Fails on length - 1.
add(
    "ragged_sum",
    "wrong",
    "no tail for a length that four does not divide",
    [normal(64, 128), lambda rng: rng.choice([16, 32, 64, 96, 128], 64).astype("int32"), out(64)],
    lambda x, length, y: [np.where(np.arange(128) < length[:, None], x, 0).sum(1)],
)
# Fails on -x.
add(
    "tile_index",
    "wrong",
    "division truncates where it should round down",
    [integers("int32", 0, 4096, 8192), out(8192, dtype="int32")],
    lambda x, y: [x // 24],
)

add(
    "fma_matvec",
    "right",
    "backwards in sixteen fused lanes, then a tree",
    [normal(64, 1003), normal(1003), out(64)],
    lambda w, x, y: [w @ x],
)
add("online_softmax", "right", "a running maximum rescales the sum", [normal(32, 200), out(32, 200)], softmax)
add(
    "polynomial_exp",
    "right",
    "range reduction and a polynomial, good to an ulp or two",
    [normal(8192), out(8192)],
    lambda x, y: [np.exp(x)],
)
add(
    "embedding_bag",
    "right",
    "index inputs, and two partial sums",
    [normal(500, 32), integers("int32", 0, 500, 64, 12), out(64, 32)],
    lambda table, index, y: [table[index].sum(1)],
)
add("momentum_step", "right", "two fused updates in place", [normal(5001)] * 3, momentum, outputs=2)
add(
    "quantised_matmul",
    "right",
    "the zero point is folded out exactly",
    [integers("uint8", 0, 256, 16, 300), integers("int8", -128, 128, 24, 300), out(16, 24, dtype="int32")],
    lambda a, b, y: [(a - 128) @ b.T],
)
add("row_std", "right", "Welford's update in double", [normal(48, 333), out(48)], lambda x, y: [x.std(1)])
add(
    "softplus",
    "right",
    "a stable form, with a shortcut that is exact in float32",
    [normal(8192), out(8192)],
    lambda x, y: [np.logaddexp(0, x)],
)
add(
    "doubling_scan",
    "right",
    "another order, in static scratch that every call overwrites",
    [normal(16, 1000), out(16, 1000)],
    lambda x, y: [x.cumsum(1)],
)
add(
    "alpha_blend",
    "right",
    "shifts divide by 255 exactly, and 16 bits suffice",
    [*[integers("uint8", 0, 256, 10007)] * 3, out(10007, dtype="uint8")],
    lambda a, b, alpha, y: [(a * alpha + b * (255 - alpha) + 127) // 255],
)
