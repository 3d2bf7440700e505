"""Random contractions, each with NumPy's answer."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401
import numpy as np
from tvm import te, topi

SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 31, 32, 33, 48, 67, 80, 131]


@dataclass
class Case:
    text: str
    tensors: list
    inputs: list
    expected: np.ndarray
    tolerance: float = 1e-5


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw(rng, shape, dtype):
    """A placeholder and its values. Integers often take the ends of their range, where sums saturate."""
    shape = [int(n) for n in shape]
    if "int" not in dtype:
        return te.placeholder(shape, dtype), rng.standard_normal(shape).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(low, high, shape, dtype, endpoint=True)
    ends = rng.choice(np.array([low, high], dtype), shape)
    return te.placeholder(shape, dtype), np.where(rng.random(shape) < 0.5, ends, values)


def wide(array):
    return array.astype("int64" if "int" in str(array.dtype) else "float64")


def finish(rng, text, pairs, tensor, answer):
    """Adds one of several epilogues."""
    dtype = str(tensor.dtype)
    kind = pick(rng, ["none", "none", "bias", "residual", "gate", "permute", "flatten"])
    if "int" in dtype:
        answer, kind = answer.astype(dtype), kind.replace("gate", "scale")
    if kind == "bias":
        axis = rng.integers(answer.ndim)
        pairs.append(draw(rng, [n if i == axis else 1 for i, n in enumerate(answer.shape)], dtype))
        tensor, answer = topi.nn.relu(tensor + pairs[-1][0]), np.maximum(answer + pairs[-1][1], 0)
    elif kind == "residual":
        pairs.append(draw(rng, answer.shape, dtype))
        tensor, answer = tensor + pairs[-1][0], answer + pairs[-1][1]
    elif kind == "gate":
        tensor, answer = tensor * topi.tanh(tensor), answer * np.tanh(answer)
    elif kind == "scale":
        tensor, answer = tensor.astype("float32") * 0.25, answer.astype("float32") * np.float32(0.25)
    elif kind == "permute":
        last = answer.shape[-1]
        parts = next(n for n in (4, 3, 2, 1) if last % n == 0)
        shape = (*answer.shape[:-1], parts, last // parts)
        order = [int(n) for n in rng.permutation(len(shape))]
        tensor = topi.transpose(topi.reshape(tensor, shape), order)
        answer = answer.reshape(shape).transpose(order)
    elif kind == "flatten":
        tensor, answer = topi.reshape(tensor, [answer.size]), answer.ravel()
    tolerance = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}.get(dtype, 0)
    return Case(f"{text} {kind}", [t for t, _ in pairs] + [tensor], [a for _, a in pairs], answer, tolerance)


FLOATS = [("float32",) * 3] * 4 + [("float64",) * 3, ("float16",) * 3, ("bfloat16", "bfloat16", "float32")]
INTEGERS = [(a, b, "int32") for a in ("int8", "uint8") for b in ("int8", "uint8")]
INTEGERS += [("int16", "int16", "int32"), ("int8", "int8", "int16"), ("int32", "uint8", "int64")]


def einsum(rng, types=FLOATS, is_row_major=False):
    left, right, out = pick(
        rng, ["ik kj ij"] * 4 + ["bik bkj bij", "bik kj bij", "ik k i", "ikl klj ij"]
    ).split()
    left, right = ("".join(rng.permutation(list(each))) for each in (left, right))
    left, right, out = ("ik", "kj", "ij") if is_row_major else (left, right, out)
    out = "".join(rng.permutation(list(out))) if rng.random() < 0.3 else out
    sizes = {name: pick(rng, SIZES[:5] if name in "bl" else SIZES[1:]) for name in "bijkl"}
    sizes[pick(rng, "ij")] = pick(rng, SIZES)
    sizes |= {"i": pick(rng, SIZES[:6]), "j": pick(rng, SIZES[6:])} if is_row_major else {}
    *given, dtype = pick(rng, types)
    pairs = [draw(rng, [sizes[n] for n in names], t) for names, t in zip((left, right), given, strict=True)]
    operands = [(tensor.astype(dtype) if rng.random() < 0.3 else tensor, wide(a)) for tensor, a in pairs]
    for side, names in enumerate((left, right)):
        if rng.random() < 0.4 and given[side] not in ("float16", "bfloat16"):
            shape = [1 if n in "kl" or rng.random() < 0.5 else sizes[n] for n in names]
            pairs.append(zero := draw(rng, shape, given[side]))
            tensor, array = operands[side]
            operands[side] = tensor.astype(dtype) - zero[0].astype(dtype), array - wide(zero[1])
    summed = {n: te.reduce_axis((0, sizes[n]), n) for n in "kl" if n in left}

    def element(*indices):
        index = dict(zip(out, indices, strict=True)) | summed
        a, b = (t(*(index[n] for n in names)) for (t, _), names in zip(operands, (left, right), strict=True))
        return te.sum(a.astype(dtype) * b.astype(dtype), list(summed.values()))

    answer = np.einsum(f"{left},{right}->{out}", operands[0][1], operands[1][1])
    text = f"{left},{right}->{out} {sizes} {given} {dtype} {len(pairs)}"
    return finish(rng, text, pairs, te.compute(answer.shape, element), answer)


def convolution(rng, types=FLOATS, **fixed):
    rank = fixed.get("rank", pick(rng, [1, 2, 2, 2, 3]))
    groups = fixed.get("groups", pick(rng, [1, 1, 1, 2, 3, 20]))
    channels, filters = (pick(rng, [1, 1, 1, 2] if groups == 20 else SIZES[:-3]) for _ in range(2))
    channels = max(channels, 2 * (groups < 20))
    window = fixed.get("window", [pick(rng, [1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)])
    window[0] += channels == 1 and window[0] == 1
    strides, dilation = (
        fixed.get(n, [pick(rng, [1, 1, 1, 2]) for _ in window]) for n in ("strides", "dilation")
    )
    before, after = ([int(rng.integers(k)) for k in window] for _ in range(2))
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
    size = [span + int(rng.integers(2, [0, 70, 20, 6][rank])) for span in spans]
    batch, is_last, is_filter_last = pick(rng, [1, 1, 2]), rng.random() < 0.5, rng.random() < 0.5
    x_type, w_type, dtype = pick(rng, types)

    def image(n, c, place):
        return [n, *place, c] if is_last else [n, c, *place]

    def weight(f, c, place):
        return [*place, c, f] if is_filter_last else [f, c, *place]

    pairs = [
        draw(rng, image(batch, groups * channels, size), x_type),
        draw(rng, weight(groups * filters, channels, window), w_type),
    ]
    padded = topi.nn.pad(pairs[0][0], image(0, 0, before), image(0, 0, after))
    x = np.pad(wide(pairs[0][1]), list(zip(image(0, 0, before), image(0, 0, after), strict=True)))
    x = np.moveaxis(x, -1, 1) if is_last else x
    w = np.moveaxis(wide(pairs[1][1]), (-1, -2), (0, 1)) if is_filter_last else wide(pairs[1][1])
    views = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    views = views[(..., *(slice(None, None, step) for step in (*strides, *dilation)))]
    out, taps = "xyz"[:rank], "uvw"[:rank]
    answer = np.einsum(
        f"ngc{out}{taps},gfc{taps}->ngf{out}",
        views.reshape(batch, groups, channels, *views.shape[2:]),
        w.reshape(groups, filters, channels, *window),
        optimize=True,
    )
    answer = answer.reshape(batch, groups * filters, *answer.shape[3:])
    answer = np.moveaxis(answer, 1, -1) if is_last else answer
    c, ks = te.reduce_axis((0, channels)), [te.reduce_axis((0, k)) for k in window]

    has_pad_stage = rng.random() < 0.7

    def element(n, *rest):
        f, place = (rest[-1], rest[:-1]) if is_last else (rest[0], rest[1:])
        moved = [p * s + k * d for p, s, k, d in zip(place, strides, ks, dilation, strict=True)]
        channel, b = f // filters * channels + c, pairs[1][0](*weight(f, c, ks)).astype(dtype)
        if has_pad_stage:
            return te.sum(padded(*image(n, channel, moved)).astype(dtype) * b, [c, *ks])
        moved = [each - first for each, first in zip(moved, before, strict=True)]
        is_inside = te.all(*(te.all(each >= 0, each < end) for each, end in zip(moved, size, strict=True)))
        product = pairs[0][0](*image(n, channel, moved)).astype(dtype) * b
        return te.sum(te.if_then_else(is_inside, product, te.const(0, dtype)), [c, *ks])

    tensor = te.compute(answer.shape, lambda *indices: element(*indices))
    text = f"conv {[a.shape for _, a in pairs]} {groups=} {strides=} {dilation=} {before=} {after=}"
    text += f" {has_pad_stage=}"
    return finish(
        rng, f"{text} {is_last=} {is_filter_last=} {x_type} {w_type} {dtype}", pairs, tensor, answer
    )


def integer_einsum(rng):
    return einsum(rng, INTEGERS)


def integer_rows(rng):
    return einsum(rng, INTEGERS[:5], is_row_major=True)


def integer_convolution(rng):
    return convolution(rng, INTEGERS[:5])


def small_window(rng):
    return convolution(rng, FLOATS[:5], rank=2, groups=1, window=[3, 3], strides=[1, 1], dilation=[1, 1])


def transposed_convolution(rng):
    channels, filters, size = pick(rng, SIZES[1:12]), pick(rng, SIZES[1:12]), int(rng.integers(2, 9))
    window, step = pick(rng, [2, 3, 4, 5]), pick(rng, [1, 2, 2, 3])
    crop = int(rng.integers(window // 2 + window % 2))
    pairs = [draw(rng, (1, channels, size, size + 1), "float32")]
    pairs.append(draw(rng, (channels, filters, window, window), "float32"))
    (x, xs), (w, ws) = pairs
    full = np.zeros((1, filters, (size - 1) * step + window, size * step + window))
    for u, v in np.ndindex(window, window):
        part = np.einsum("ncyx,cf->nfyx", wide(xs), wide(ws[:, :, u, v]))
        full[:, :, u : u + size * step : step, v : v + (size + 1) * step : step] += part
    answer = full[:, :, crop : full.shape[2] - crop, crop : full.shape[3] - crop]
    tensor = topi.nn.conv2d_transpose_nchw(x, w, (step, step), crop, "float32", (0, 0))
    return finish(rng, f"transposed {xs.shape} {ws.shape} {step=} {crop=}", pairs, tensor, answer)


def transposed_by_hand(rng):
    """With the test for the zeros between elements inside the sum, in either layout."""
    channels, filters, size = pick(rng, SIZES[1:12]), pick(rng, SIZES[:12]), int(rng.integers(2, 40))
    window, step, is_last = pick(rng, [2, 3, 4, 7]), pick(rng, [2, 2, 3, 4]), rng.random() < 0.5
    crop = int(rng.integers(window // 2 + window % 2))
    *given, dtype = pick(rng, [FLOATS[0], INTEGERS[2]])
    pairs = [draw(rng, (size, channels) if is_last else (channels, size), given[0])]
    pairs.append(draw(rng, (window, channels, filters), given[1]))
    (x, xs), (w, ws) = pairs
    full = np.zeros(((size - 1) * step + window, filters), wide(xs).dtype)
    for u in range(window):
        full[u : u + size * step : step] += wide(xs if is_last else xs.T) @ wide(ws[u])
    answer = full[crop : len(full) - crop]
    c, k = te.reduce_axis((0, channels)), te.reduce_axis((0, window))

    def element(*indices):
        y, f = indices if is_last else indices[::-1]
        at = (y + crop - k) // step
        is_inside = te.all((y + crop - k) % step == 0, y + crop >= k, at < size)
        product = (x[at, c] if is_last else x[c, at]).astype(dtype) * w[k, c, f].astype(dtype)
        return te.sum(te.if_then_else(is_inside, product, te.const(0, dtype)), [c, k])

    answer = answer if is_last else answer.T
    text = f"transposed {xs.shape} {ws.shape} {step=} {crop=} {is_last=} {dtype}"
    return finish(rng, text, pairs, te.compute(answer.shape, element), answer)


def attention(rng):
    heads, tokens, width = pick(rng, [1, 2, 3]), pick(rng, SIZES[1:]), pick(rng, SIZES[1:12])
    pairs = [draw(rng, (heads, tokens, width), "float32") for _ in range(3)]
    (q, k, v), (qs, ks, vs) = [t for t, _ in pairs], [wide(a) for _, a in pairs]
    weights = topi.nn.softmax(topi.nn.batch_matmul(q, k) * 0.25)
    scores = np.exp(qs @ ks.swapaxes(1, 2) * 0.25)
    answer = scores / scores.sum(-1, keepdims=True) @ vs
    tensor = topi.nn.batch_matmul(weights, v, transpose_b=False)
    return finish(rng, f"attention {qs.shape}", pairs, tensor, answer)


def gated_layers(rng):
    rows, outer, inner = (pick(rng, SIZES[1:]) for _ in range(3))
    pairs = [draw(rng, shape, "float32") for shape in [(rows, outer), *[(inner, outer)] * 2, (outer, inner)]]
    (x, gate, up, down), (xs, gates, ups, downs) = [t for t, _ in pairs], [wide(a) for _, a in pairs]
    tensor = topi.nn.dense(topi.nn.relu(topi.nn.dense(x, gate)) * topi.nn.dense(x, up), down) + x
    answer = (np.maximum(xs @ gates.T, 0) * (xs @ ups.T)) @ downs.T + xs
    return finish(rng, f"gated {rows} {outer} {inner}", pairs, tensor, answer)
