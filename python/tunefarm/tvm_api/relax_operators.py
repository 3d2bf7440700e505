"""The operators of Relax that the graph has too, so that the passes can fuse them and check their indices.

A converter gives None for a form that it leaves to TVM. Its result is reshaped and cast to the call's type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunefarm.ir.graph import Node, Shape, broadcast, cast, constant, elementwise, transpose, where, widen
from tunefarm.ir.operators import arithmetic as a
from tunefarm.ir.operators import layers, quantizing
from tunefarm.ir.operators import moving as m
from tunefarm.ir.operators import windows as w
from tunefarm.ir.operators.faults import Faults
from tunefarm.ir.sizes import most


@dataclass(frozen=True)
class Call:
    attribute: Callable[[str], Any]
    results: Sequence[tuple[Shape, str]]
    faults: Faults

    @property
    def shape(self) -> Shape:
        return self.results[0][0]


Table = dict[str, Callable[..., Any]]
_SCATTERS = {"update": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _plain(function: Callable[..., Node]) -> Callable[..., Node | None]:
    return lambda _, *given: function(*given) if all(isinstance(each, Node) for each in given) else None


def _division(op: str, call: Call, x: Any, y: Any) -> Node | None:
    return call.faults.divided(op, x, y) if isinstance(x, Node) and isinstance(y, Node) else None


def _operands(call: Call, *given: Node) -> list[Node]:
    dtype = call.results[0][1]
    return list(given) if "float16" in dtype else [widen(each, dtype) for each in given]


def _in_order(x: Node, layout: str, first: str) -> Node:
    return transpose(
        x, [*map(layout.index, first), *(n for n, each in enumerate(layout) if each not in first)]
    )


def _windowed(function: Callable[..., Node], call: Call, x: Node, weights: Node | None = None) -> Node | None:
    get = call.attribute
    layout, out, count = get("data_layout" if weights else "layout"), get("out_layout"), x.rank - 2
    places = "DHW"[3 - count :]
    if any(each.replace("N", "").replace("C", "") != places for each in (layout, out)):
        return None
    if weights and get("kernel_layout").replace("O", "").replace("I", "") != places:
        return None
    bank = weights and _in_order(weights, get("kernel_layout"), "OI")
    taps, sides = list(map(most, bank.shape[2:])) if bank else get("pool_size"), get("padding")
    windows = list(map(w.Window, taps, get("strides"), get("dilation"), sides[:count], sides[count:]))
    y = function(call, _in_order(x, layout, "NC"), windows, bank)
    return (
        transpose(y, [f"NC{places}".index(each) for each in out]) if y.size == math.prod(call.shape) else None
    )


def _convolution(call: Call, x: Node, windows: list[w.Window], bank: Node) -> Node:
    x, bank = _operands(call, x, bank)
    return w.convolution(x, bank, windows, call.attribute("groups"))


def _average(call: Call, x: Node, windows: list[w.Window], _: None) -> Node:
    return w.average_pool(
        x, windows, bool(call.attribute("ceil_mode")), bool(call.attribute("count_include_pad"))
    )


def _greatest(call: Call, x: Node, windows: list[w.Window], _: None) -> Node:
    return w.pool("max", x, windows, bool(call.attribute("ceil_mode")))


def _adaptive(call: Call, x: Node) -> Node | None:
    is_usual = call.attribute("layout").startswith("NC") and call.attribute("layout") == call.attribute(
        "out_layout"
    )
    return w.adaptive_average_pool(x, call.shape[2:]) if is_usual else None


def _norm(call: Call, x: Node, scale: Node, bias: Node | None = None) -> Node | None:
    axes, epsilon = sorted(each % x.rank for each in call.attribute("axes")), call.attribute("epsilon")
    if axes != list(range(axes[0], x.rank)) or (
        bias and not (call.attribute("center") and call.attribute("scale"))
    ):
        return None
    return (
        layers.layer_norm(x, axes[0], scale, bias, epsilon)
        if bias
        else layers.rms_norm(x, axes[0], scale, epsilon)
    )[0]


def _dequantize(call: Call, x: Node, *parameters: Node) -> Node:
    return quantizing.dequantize(x, *(m.along(each, call.attribute("axis"), x.rank) for each in parameters))


def _top(call: Call, x: Node) -> Sequence[Node]:
    axis = call.attribute("axis")
    both = a.top(x, axis, call.shape[axis], largest=bool(call.attribute("largest")))
    return both[call.attribute("ret_type") == "indices" :]


def _sort(which: int, call: Call, x: Node) -> Node:
    axis = call.attribute("axis")
    return a.top(x, axis, x.shape[axis], largest=bool(call.attribute("descending")))[which]


def _scan(op: str, call: Call, x: Node) -> Node:
    x = cast(x, x.dtype if "float16" in call.results[0][1] else call.results[0][1])
    x, axis = (m.reshaped(x, -1), 0) if (axis := call.attribute("axis")) is None else (x, axis % x.rank)
    if call.attribute("exclusive"):
        x = m.padded(x, m.replaced([(0, 0)] * x.rank, axis, (1, -1)), value=int(op == "cumprod"))
    return a.scanned(op, x, axis)


_AS_NAMED = (
    "add subtract multiply maximum minimum abs negative sqrt exp log erf sigmoid tanh sin cos floor ceil"
)
_AS_NAMED += " equal less less_equal"
COMPUTING: Table = {
    **{name: _plain(partial(elementwise, name)) for name in _AS_NAMED.split()},
    **{name: partial(_division, name) for name in ("divide", "floor_divide")},
    **{
        n: lambda call, x, op=n: a.reduced(op, x, call.attribute("axis"))
        for n in ("sum", "mean", "max", "min", "prod")
    },
    **{name: partial(_scan, name) for name in ("cumsum", "cumprod")},
    **{f"nn.conv{n}d": partial(_windowed, _convolution) for n in (1, 2, 3)},
    **{f"nn.max_pool{n}d": partial(_windowed, _greatest) for n in (1, 2, 3)},
    **{f"nn.avg_pool{n}d": partial(_windowed, _average) for n in (1, 2, 3)},
    **{f"nn.adaptive_avg_pool{n}d": _adaptive for n in (1, 2, 3)},
    **dict.fromkeys(("nn.layer_norm", "nn.rms_norm"), _norm),
    "greater": _plain(operator.gt),
    "greater_equal": _plain(operator.ge),
    "power": _plain(a.power),
    "square": _plain(lambda x: x * x),
    "rsqrt": _plain(lambda x: 1 / a.sqrt(x)),
    "nn.relu": _plain(a.relu),
    "nn.gelu": _plain(a.gelu),
    "nn.gelu_tanh": _plain(lambda x: a.gelu(x, "tanh")),
    "nn.silu": _plain(lambda x: x * a.sigmoid(x)),
    "nn.leakyrelu": lambda call, x: a.leaky_relu(x, call.attribute("alpha")),
    "clip": lambda _, x, *ends: (
        a.clip(x, *(each.value for each in ends)) if all(hasattr(n, "value") for n in ends) else None
    ),
    "nn.softmax": lambda call, x: layers.softmax(x, call.attribute("axis")),
    "nn.log_softmax": lambda call, x: layers.log_softmax(x, call.attribute("axis")),
    "variance": lambda call, x: layers.moments(x, call.attribute("axis"))[2],
    "std": lambda call, x: a.sqrt(layers.moments(x, call.attribute("axis"))[2]),
    "matmul": lambda call, *given: layers.matmul(*_operands(call, *given)),
    "dequantize": _dequantize,
    "topk": _top,
    "sort": partial(_sort, 0),
    "argsort": partial(_sort, 1),
}


def _take(call: Call, x: Node, index: Any) -> Node | None:
    axis, mode = call.attribute("axis") or 0, call.attribute("mode")
    index = constant(index.value, "int64") if hasattr(index, "value") else index
    if not isinstance(index, Node) or mode not in ("fast", "clip"):
        return None
    return m.take(x, call.faults.index(index, x.shape[axis]) if mode == "fast" else index, axis)


def _checked(call: Call, x: Node, indices: Sequence[Node]) -> list[Node]:
    return list(map(call.faults.index, indices, x.shape))


def _coordinates(indices: Node) -> list[Node]:
    return [m.squeeze(each, -1) for each in m.split(indices, -1, [1] * most(indices.shape[-1]))]


def _along(call: Call, x: Node, index: Node) -> list[Node]:
    return m.places_along(call.faults.index(index, x.shape[call.attribute("axis")]), call.attribute("axis"))


def _gather_nd(call: Call, x: Node, indices: Node) -> Node:
    own = m.places_along(_coordinates(indices)[0], -1)[: call.attribute("batch_dims")]
    return m.gather(x, *_checked(call, x, [*own, *_coordinates(indices)]))


def _pad(call: Call, x: Node) -> Node | None:
    sides = call.attribute("pad_width")
    widths = list(zip(sides[::2], sides[1::2], strict=True))
    return (
        m.padded(x, widths, value=call.attribute("pad_value"))
        if call.attribute("pad_mode") == "constant"
        else None
    )


MOVING: Table = {
    **dict.fromkeys(
        ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten", "astype"), lambda _, x, *__: x
    ),
    "broadcast_to": lambda call, x, _: broadcast(x, call.shape),
    "permute_dims": lambda call, x: transpose(
        x, [n % x.rank for n in call.attribute("axes") or range(x.rank)[::-1]]
    ),
    "where": _plain(where),
    "concat": lambda call, parts: m.concat(parts, call.attribute("axis") or 0),
    "stack": lambda call, parts: m.stack(parts, call.attribute("axis") or 0),
    "split": lambda call, x: m.split(
        x, axis := call.attribute("axis"), [shape[axis] for shape, _ in call.results]
    ),
    "nn.pad": _pad,
    "take": _take,
    "gather_elements": lambda call, x, index: m.gather(x, *_along(call, x, index)),
    "gather_nd": _gather_nd,
    "index_tensor": lambda call, x, indices: m.gather(x, *_checked(call, x, indices)),
    "index_put": lambda call, x, indices, new: m.scatter(
        x, _checked(call, x, indices), new, "add" * bool(call.attribute("accumulate"))
    ),
    "scatter_elements": lambda call, x, index, new: m.scatter(
        x, _along(call, x, index), new, _SCATTERS[call.attribute("reduction")]
    ),
    "scatter_nd": lambda call, x, indices, new: m.scatter(
        x, _checked(call, x, _coordinates(indices)), new, _SCATTERS[call.attribute("reduction")]
    ),
}
