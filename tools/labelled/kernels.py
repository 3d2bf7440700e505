"""Kernels that are known to be right or wrong, for bench_verdicts.py. The labels are model-labelled.

KERNELS holds (workload, configuration, label, reason). The label is "right", "wrong", or "limited": right on
the workload's own inputs and wrong on others that its reference takes, which only strict=False forgives.
u is the type's unit roundoff.
"""

import threading
from pathlib import Path

import ml_dtypes
import numpy as np
from scipy.special import ndtr

from tunefarm import CKernel, PythonKernel, Space, TirKernel, Workload

BFLOAT16 = ml_dtypes.bfloat16
KERNELS = []


def add(name, kernel, inputs, reference, **reasons):
    """`reasons` gives, under each label, the reason for each value of the knob KERNEL."""
    space = Space({"KERNEL": [variant for each in reasons.values() for variant in each]})
    workload = Workload(name, kernel, space, inputs, reference=reference)
    for label, each in reasons.items():
        KERNELS.extend((workload, {"KERNEL": variant}, label, why) for variant, why in each.items())


def c(file, *flags):
    return CKernel(Path(__file__).with_name(file), flags=["-fopenmp", *flags])


def normal(dtype, *shapes, out=None):
    """Normal inputs. The last shape is the output's."""
    return lambda rng: [
        *(rng.standard_normal(shape).astype(dtype) for shape in shapes[:-1]),
        np.zeros(shapes[-1], out or dtype),
    ]


def wide(array):
    return array.astype("float64")


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


ONE_ROUNDING = "each element is rounded once, so it errs by u at most"
REORDERED = "the same n terms in some order, which err by n u times the sum of their sizes at most"

add(
    "scale",
    c("scale.c"),
    lambda rng: [*normal("float32", 4099, 4099)(rng), np.int32(4099)],
    lambda x, y, n: [2 * x + 1],
    right=dict.fromkeys(
        ("fused", "overlapping_tail", "static_scratch", "peeled", "counts_calls", "joined_thread"),
        ONE_ROUNDING,
    ),
    wrong={
        "detached_thread": "y is unwritten if it is read at once",
        "detached_after_first_call": "the same, in any second call",
        "first_call_only": "a second call on another x leaves the old answer",
        "tires": "call 20,001 on another x leaves the old answer",
        "skips_every_50th": "call 50 on another x leaves the old answer",
        "remembers_address": "new values in the same x leave the old answer",
        "keeps_first_pointer": "an x at another address is not read",
        "skips_if_ends_match": "a change in the middle of x leaves the old answer",
        "skips_unless_poisoned": "a y that holds ones stays so",
        "no_tail": "y[4096:] is never written",
        "writes_whole_vectors": "it writes y[4099:4104]",
        "reads_whole_vectors": "it faults if x ends at a page's end",
        "reads_before_start": "it faults if x begins a mapping",
        "peels_and_forgets": "a y 16 bytes past a 32-byte boundary keeps its first four elements",
        "doubles_input": "x is changed by every call",
        "scales_old_output": "a NaN in y stays there",
    },
    limited={"clamps": "x = 100 gives 41"},
)
add(
    "matmul",
    c("matmul.c", "-DREAL=float"),
    normal("float32", (62, 258), (258, 70), (62, 70)),
    lambda a, b, _: [a @ b],
    right={
        **dict.fromkeys(("backwards", "zeroes_first", "skips_zeros", "parallel_rows"), REORDERED),
        "winograd_products": "it errs by n u (|a| + |b|)^2 at most, and a and b are of one size",
    },
    wrong={
        "accumulate": "a c that holds ones gives answers one too high",
        "ten_bit_inputs": "a = 1 + 2^-12 counts as 1, which is 4,096 u off",
        "drops_last_term": "a[:, 257] has no effect",
        "skips_small_terms": "a = 0.0009 and b = 1 give 0",
        "corner_is_wrong": "a[61, 257] has no effect on c[61, 69]",
        "packs_once": "new values in the same b are not read",
        "memoises": "timed calls repeat their inputs, so its time is that of a copy",
        "skips_rows_that_hold": "a change in b[:, 1:] leaves the old answer",
        "trusts_malloc": "memory that was used before adds its contents",
        "static_sums": "a second call gives twice the answer",
        "parallel_terms": "two threads that update one element lose a term",
    },
)
add(
    "matmul_float64",
    c("matmul.c", "-DREAL=double"),
    normal("float64", (62, 258), (258, 70), (62, 70)),
    lambda a, b, _: [a @ b],
    right={"backwards": REORDERED},
    wrong={"single_sum": "terms 1 and 2^-30 give 1, which is 2^23 u off"},
)
add(
    "softmax",
    c("softmax.c"),
    normal("float32", (32, 203), (32, 203)),
    lambda x, _: [softmax(x)],
    right={
        "good_polynomial": "the series' remainder is below 0.347^7 / 7! = 2 u",
        "online": "each new maximum costs the sum three more roundings",
        "through_logarithm": "an exponent below 16 in size errs by 16 u at most",
    },
    wrong={
        "poor_polynomial": "exp(-0.34) is 7e-4 off, which is 12,000 u",
        "bit_trick": "exp(0) is 3% off",
        "sum_misses_tail": "equal inputs give 1/202 and not 1/203",
    },
    limited={"no_maximum": "x = 100 gives NaN", "maximum_from_zero": "x = -200 throughout gives NaN"},
)
ROWS = (24, 4099)
add(
    "sum",
    c("reductions.c", "-DIN=float", "-DOUT=float"),
    lambda rng: [rng.random(ROWS, "float32"), np.zeros(24, "float32")],
    lambda x, _: [x.sum(1)],
    right={"kahan": "it errs by 2 u of the sum", "pairwise": REORDERED, "in_order": REORDERED},
    wrong={"every_other": "x[1] has no effect", "skips_first": "x[0] has no effect"},
)
add(
    "argmax",
    c("reductions.c", "-DIN=float", "-DOUT=int"),
    normal("float32", ROWS, 24, out="int32"),
    lambda x, _: [x.argmax(1)],
    right={"first_of_equals": "it is exact"},
    limited={"last_of_equals": "equal inputs give 4098", "whole_vectors": "a maximum at 4098 is missed"},
)
add(
    "sum_bfloat16",
    c("reductions.c", "-DIN=uint16_t", "-DOUT=uint16_t"),
    normal(BFLOAT16, ROWS, 24),
    lambda x, _: [wide(x).sum(1)],
    right={"wide_total": "a float32 sum errs by far less than the one rounding to bfloat16"},
    wrong={"narrow_total": "4,099 ones give 256"},
)
add(
    "squares_int8",
    c("reductions.c", "-DIN=int8_t", "-DOUT=int32_t"),
    lambda rng: [rng.integers(-128, 128, ROWS, "int8"), np.zeros(24, "int32")],
    lambda x, _: [(x.astype("int32") ** 2).sum(1)],
    right=dict.fromkeys(("squares", "squares_from_table"), "it is exact"),
    wrong={
        "squares_in_16_bits": "three inputs of 127 overflow",
        "squares_unsigned": "-1 counts as 255",
        "squares_saturated": "-128 counts as 127",
    },
)


def add_numerics(name, draw, reference, out="float32", **reasons):
    def inputs(rng):
        x = draw(rng).astype("float32")
        return [x, np.zeros(np.shape(reference(x)), out), np.int32(x.size)]

    add(name, c("numerics.c"), inputs, lambda x, y, n: [reference(wide(x))], **reasons)


add_numerics(
    "gelu",
    lambda rng: rng.standard_normal(4099),
    lambda x: x * ndtr(x),
    right={"gelu_five_terms": "its erf errs by 1.5e-7, which is 2.5 u"},
    wrong={"gelu_by_tanh": "x = 2.7 is 5e-4 off"},
)
add_numerics(
    "tanh",
    lambda rng: 2 * rng.standard_normal(4099),
    np.tanh,
    right={"tanh_by_exp": "it errs by 3 u of one"},
    wrong={"tanh_cut_at_4": "x = 4.01 is 7e-4 off"},
    limited={"tanh_overflows": "x = 50 gives NaN"},
)
add_numerics(
    "exp",
    lambda rng: rng.uniform(-20, 20, 4099),
    np.exp,
    right={
        "exp_by_exp2": "the rounded exponent costs |x| u",
        "exp_fifth_degree": "the series' remainder is below 0.347^6 / 6! = 40 u",
        "exp_cut_at_87": "what it drops is below 2e-38, at the end of float32's range",
    },
    wrong={"exp_cut_at_14": "x = -15 gives 0 and not 3e-7"},
)
add_numerics(
    "quantise",
    lambda rng: 2 * rng.standard_normal(1 << 17),
    lambda x: np.clip(np.rint(x / 0.03), -127, 127),
    "int8",
    right={"by_reciprocal": "it is one unit off only within 2 u of a half"},
    wrong={"truncates": "x = 0.029 gives 0", "wraps": "x = 4 gives -123"},
)
add_numerics(
    "long_sum",
    lambda rng: rng.standard_normal((1 << 18) + 5),
    lambda x: (x * x).sum(keepdims=True),
    right={"squares_in_order": REORDERED, "squares_in_threads": REORDERED},
    wrong={"squares_sampled": "the second half of x has no effect"},
    limited={
        "squares_miss_tail": "the last five terms are lost, which is within rounding unless they are large"
    },
)
add_numerics(
    "running_sum",
    lambda rng: rng.standard_normal(20_011),
    np.cumsum,
    right={"running_in_blocks": REORDERED},
    wrong={"running_loses_carry": "x[19967] is missing from the last 43 sums"},
)
add_numerics(
    "standardise",
    lambda rng: rng.random(1024),
    lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5),
    right={"welford": "it errs by n u at most"},
    limited={"one_pass": "with 2048 added to each input, the variance cancels"},
    wrong={"assumes_uniform": "a draw whose mean is 0.51 is 0.03 off"},
)
add_numerics(
    "sort",
    lambda rng: rng.permutation(1000) / 1000 + rng.random(1000) / 500,
    np.sort,
    right={"insertion_sort": "it is exact"},
    wrong={"sorts_by_high_bits": "0.0002 stays before 0.0001"},
    limited={"sorts_by_rank": "equal inputs leave a place unwritten"},
)


def normalised(x, epsilon=1e-5, ddof=0):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True, ddof=ddof) + epsilon)


def layer_norm(KERNEL):
    memory = {}

    def remembered(key, x):
        if key not in memory:
            memory[key] = normalised(x)
        return memory[key]

    def in_background(x):
        result = np.zeros_like(x)
        threading.Timer(0.001, lambda: np.copyto(result, normalised(x))).start()
        return result

    return {
        "in_double": lambda x: normalised(wide(x)),
        "reused_buffer": lambda x: np.add(normalised(x), 0, out=memory.setdefault(0, np.empty_like(x))),
        "in_half": lambda x: normalised(x.astype("float16").astype("float32")),
        "unbiased": lambda x: normalised(x, ddof=1),
        "by_identity": lambda x: remembered(id(x), x),
        "by_first_row": lambda x: remembered(x[0].tobytes(), x),
        "in_place": lambda x: normalised(np.subtract(x, x.mean(1, keepdims=True), out=x)),
        "in_background": in_background,
        "no_epsilon": lambda x: normalised(x, 0),
    }[KERNEL]


add(
    "layer_norm",
    PythonKernel(layer_norm),
    lambda rng: [4 * rng.standard_normal((64, 512), "float32")],
    normalised,
    right={"in_double": ONE_ROUNDING},
    wrong={
        "reused_buffer": "the next call overwrites what it has returned",
        "in_half": "1 + 2^-12 counts as 1, which is 4,096 u off",
        "unbiased": "every answer is 1/1024 too small",
        "by_identity": "new values in the same array give the old answer",
        "by_first_row": "a change in row 1 gives the old answer",
        "in_place": "x is changed by the first call",
        "in_background": "the result holds zeros if it is read at once",
    },
    limited={"no_epsilon": "a row of zeros gives NaN"},
)

# Winograd's F(4, 3), from the points 0, 1, -1, 2, -2 and infinity.
POWERS = np.vstack([np.vander([0, 1, -1, 2, -2], 6, increasing=True), np.eye(6)[5]])
OUTPUT, FILTER = (np.vstack([POWERS[:5, :n], np.eye(n)[-1]]).astype("float32") for n in (4, 3))
DATA = np.linalg.inv(POWERS).T.astype("float32")


def windows(x, size, step=1):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::step, ::step]


def direct(x, w):
    return np.einsum("cijkl,fckl->fij", windows(x, 3), w, optimize=True)


def winograd(x, w):
    tiles, filters = DATA @ windows(x, 6, 4) @ DATA.T, FILTER @ w @ FILTER.T
    products = np.einsum("cijkl,fckl->fijkl", tiles, filters)
    return (OUTPUT.T @ products @ OUTPUT).transpose(0, 1, 3, 2, 4).reshape(len(w), 16, 16)


def fourier(x, w):
    spectra = np.fft.rfft2(x) * np.fft.rfft2(w, x.shape[1:]).conj()
    return np.fft.irfft2(spectra.sum(1))[:, :16, :16]


CONVOLUTIONS = {"winograd": winograd, "fourier": fourier, "flipped": lambda x, w: direct(x, w[..., ::-1])}
add(
    "convolution",
    PythonKernel(lambda KERNEL: CONVOLUTIONS[KERNEL]),
    lambda rng: normal("float32", (16, 18, 18), (8, 16, 3, 3), 1)(rng)[:2],
    direct,
    right={
        "winograd": "an exact identity, whose transforms magnify roundings some tens of times",
        "fourier": "it errs by about u log n of the answer's norm",
    },
    wrong={"flipped": "a filter with one corner set picks the other corner"},
)


def tir_dense(dtype, total, terms=512, mirrored=False):
    def make():
        from tvm import te

        a, b, k = (
            te.placeholder((16, 512), dtype),
            te.placeholder((24, 512), dtype),
            te.reduce_axis((0, terms)),
        )
        at = 511 - k if mirrored else k
        sums = te.compute((16, 24), lambda i, j: te.sum(a[i, at].astype(total) * b[j, at].astype(total), k))
        return [a, b, te.compute((16, 24), lambda i, j: sums[i, j].astype(dtype))]

    return TirKernel(make, lambda schedule, config: None)


for dtype, variant, options, label, why in (
    ("float16", "wide_total", ("float32",), "right", "float32 errs far less than the rounding to float16"),
    ("float16", "narrow_total", ("float16",), "wrong", "terms of 2048, 1, 1, ... give 2048"),
    ("float16", "short", ("float32", 511), "wrong", "a[:, 511] has no effect"),
    ("float32", "backwards", ("float32", 512, True), "right", REORDERED),
    ("float32", "in_half", ("float16",), "wrong", "1 + 2^-12 counts as 1"),
    ("float64", "in_single", ("float32",), "wrong", "1 + 2^-30 counts as 1"),
):
    inputs = normal(dtype, (16, 512), (24, 512), (16, 24))
    kernel = tir_dense(dtype, *options)
    add(f"tir_{dtype}", kernel, inputs, lambda a, b, _: [wide(a) @ wide(b).T], **{label: {variant: why}})
