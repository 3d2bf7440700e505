"""One program for a range of sizes against the program for each size alone. Both are analytic choices.

The operators are those of MiniLM, of distilgpt2 with a cache, and of ResNet-50, with constant weights,
and the built-in ones.
"""

import math
import time

import numpy as np
from tvm import te, topi

from benchkit import Report, arguments
from tunefarm.codegen.spaces import match
from tunefarm.ir.sizes import symbol
from tunefarm.tvm_api import operators
from tunefarm.tvm_api.compiler import checked_target
from tunefarm.tvm_api.modules import tvm
from tunefarm.tvm_api.sizes import is_scalar, ranged, specialised


def product(x, w, transposed=False):
    k = te.reduce_axis((0, x.shape[-1]))

    def element(*i):
        return te.sum(
            x(*i[:-1], k) * w(*i[: len(w.shape) - 2], *((i[-1], k) if transposed else (k, i[-1]))), k
        )

    return te.compute((*x.shape[:-1], w.shape[-2 if transposed else -1]), element)


def dense(k, n, gelu=False):
    def make(b, s, **_):
        x, w, bias = te.placeholder((b, s, k)), te.placeholder((k, n)), te.placeholder((n,))
        y = product(x, w) + bias
        return [x, w, bias, y * 0.5 * (topi.erf(y * math.sqrt(0.5)) + 1.0) if gelu else y]

    return make


def attention(width):
    def make(b, s, p=0):
        q, k, v = (te.placeholder((b, 12, n, width)) for n in (s, p + s, p + s))
        mask = te.placeholder((b, 1, s, p + s))
        weights = topi.nn.softmax(product(q, k, True) * 0.125 + mask)
        return [q, k, v, mask, topi.transpose(product(weights, v), (0, 2, 1, 3))]

    return make


def layer_norm(n):
    def make(b, s, **_):
        x, scale, shift = te.placeholder((b, s, n)), te.placeholder((n,)), te.placeholder((n,))
        return [x, scale, shift, topi.nn.layer_norm(x, scale, shift, [2])]

    return make


def cache(b, s, p):
    past, new = te.placeholder((b, 12, p, 64)), te.placeholder((b, 12, s, 64))
    shape = (b, 12, p + s, 64)
    return [
        past,
        new,
        te.compute(shape, lambda n, h, t, d: te.if_then_else(t < p, past[n, h, t, d], new[n, h, t - p, d])),
    ]


def conv(shrink, channels, filters, window, step=1):
    def make(n, h, w):
        x = te.placeholder((n, (h + shrink - 1) // shrink, (w + shrink - 1) // shrink, channels))
        weights, bias = te.placeholder((window, window, channels, filters)), te.placeholder((filters,))
        return [x, weights, bias, topi.nn.relu(topi.nn.conv2d_nhwc(x, weights, step, window // 2, 1) + bias)]

    return make


def pool(n, h, w):
    x = te.placeholder((n, (h + 1) // 2, (w + 1) // 2, 64))
    return [x, topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1,) * 4, "max", False, "NHWC")]


# The ranges, the sizes to time, and each operator with the number of its calls in a layer or in the model.
MODELS = {
    "minilm": (
        {"b": symbol("b", 1, 16, 2), "s": symbol("s", 1, 256, 32)},
        [(1, 1), (1, 7), (1, 19), (4, 27), (1, 100), (3, 256)],
        {
            "projection": (dense(384, 384), 4),
            "up": (dense(384, 1536, gelu=True), 1),
            "down": (dense(1536, 384), 1),
            "layer_norm": (layer_norm(384), 2),
            "attention": (attention(32), 1),
        },
    ),
    "distilgpt2": (
        {"b": 1, "s": symbol("s", 1, 64, 1), "p": symbol("p", 0, 255, 64)},
        [(1, 1, 9), (1, 1, 70), (1, 1, 255), (1, 13, 1), (1, 64, 1)],
        {
            "projection": (dense(768, 768), 4),
            "up": (dense(768, 3072, gelu=True), 1),
            "down": (dense(3072, 768), 1),
            "layer_norm": (layer_norm(768), 2),
            "cache": (cache, 2),
            "attention": (attention(64), 1),
        },
    ),
    # Tuning serves these with several programs. One is far from the best at the smallest sizes.
    "built-ins": (
        {"n": symbol("n", 1, 512)},
        [(1,), (5,), (14,), (33,), (64,), (100,), (250,), (512,)],
        {
            "matmul": (lambda n: operators.matmul(n), 1),
            "matmul by rows": (lambda n: operators.matmul(256, n), 1),
            "softmax": (lambda n: operators.softmax(n=n), 1),
            "softmax by rows": (lambda n: operators.softmax(rows=n), 1),
            "conv2d": (lambda n: operators.conv2d(size=(n + 7) // 8), 1),
        },
    ),
    "resnet50": (
        {"n": symbol("n", 1, 8, 1), "h": symbol("h", 64, 384, 224), "w": symbol("w", 64, 384, 224)},
        [(1, 64, 64), (1, 224, 224), (1, 150, 333), (3, 190, 170)],
        {
            "stem": (conv(1, 3, 64, 7, 2), 1),
            "pool": (pool, 1),
            "1x1 64-256": (conv(4, 64, 256, 1), 8),
            "3x3 64": (conv(4, 64, 64, 3), 3),
            "3x3 128 stride 2": (conv(4, 128, 128, 3, 2), 3),
            "1x1 256-512 stride 2": (conv(4, 256, 512, 1, 2), 3),
            "3x3 128": (conv(8, 128, 128, 3), 3),
            "1x1 1024-256": (conv(16, 1024, 256, 1), 20),
            "3x3 256": (conv(16, 256, 256, 3), 5),
            "3x3 512": (conv(32, 512, 512, 3), 2),
            "1x1 512-2048": (conv(32, 512, 2048, 1), 5),
        },
    ),
}


class Program:
    def __init__(self, function, target, constants):
        self.function, self.space = function, match(function, target, constants)
        self.main = tvm.tirx.build(self.space.build(self.space.first), tvm.target.Target(target))["main"]

    def bound(self, tensors, sizes):
        """A call on these tensors, or on packed copies of them."""
        arrays = [each.numpy() for each in tensors]
        packed = [self.space.pack(self.space.first, n, each) for n, each in enumerate(arrays)]
        given = [
            t if p is a else tvm.runtime.tensor(p) for t, a, p in zip(tensors, arrays, packed, strict=True)
        ]
        given += [sizes[str(each.name)] for each in self.function.params if is_scalar(each)]
        return lambda: self.main(*given)


def race(calls, seconds):
    """The best CPU time of each, from rounds in which they take turns."""
    best, repeats, end = [math.inf] * len(calls), 1, time.process_time() + seconds
    while time.process_time() < end:
        for n, call in enumerate(calls):
            call()
            start = time.process_time()
            for _ in range(repeats):
                call()
            best[n] = min(best[n], (time.process_time() - start) / repeats)
        repeats = math.ceil(1e-4 / min(best))
    return best


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "models", nargs="*", default=["minilm", "distilgpt2", "resnet50"], help=", ".join(MODELS)
    )
    parser.add_argument("--only", default="", help="Operators whose name holds this.")
    parser.add_argument("--mcpu", default="native")
    parser.add_argument("--seconds", type=float, default=0.3, help="For each operator and size.")
    options = parser.parse_args()
    target, rng = (
        checked_target({"kind": "llvm", "mcpu": options.mcpu, "num-cores": 1}),
        np.random.default_rng(0),
    )
    report = Report("ranges")
    for model in options.models:
        ranges, points, layers = MODELS[model]
        points = points[:3] if options.quick else points
        print(f"{model}: time over that of the fixed shape, at {', '.join(ranges)} =", *points)
        totals = np.zeros((len(points), 2))
        for name, (make, count) in ((name, each) for name, each in layers.items() if options.only in name):
            constants = [] if model == "built-ins" or name in ("attention", "cache", "pool") else [1, 2]
            start, function = time.process_time(), ranged(make, ranges)
            general = Program(function, target, constants)
            compile_seconds, cells = time.process_time() - start, []
            for total, point in zip(totals, points, strict=True):
                sizes = dict(zip(ranges, point, strict=True))
                one = specialised(function, sizes)
                shapes = [tuple(map(int, each.ty.shape)) for each in one.params]
                tensors = [tvm.runtime.tensor(rng.random(shape, "float32") - 0.5) for shape in shapes]
                fixed = Program(one, target, constants)
                calls, answers = [each.bound(tensors, sizes) for each in (general, fixed)], []
                for call in calls:
                    call()
                    answers.append(tensors[-1].numpy())
                np.testing.assert_allclose(*answers, rtol=1e-3, atol=1e-3)
                seconds = np.array(race(calls, options.seconds))
                total += seconds * count
                cells.append(f"{seconds[0] / seconds[1]:5.2f} ({seconds[1] * 1e6:6.0f} us)")
            print(f"  {name:21}", *cells, f" compiled in {compile_seconds:.1f} s", flush=True)
        ratios = totals[:, 0] / totals[:, 1]
        detail = "at each size " + ", ".join(f"{each:.2f}" for each in ratios)
        report.figure(f"{model}: ranged over fixed", ratios.mean(), "x", at_most=1.05, detail=detail)


if __name__ == "__main__":
    main()
