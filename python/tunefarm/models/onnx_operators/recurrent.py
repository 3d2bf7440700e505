"""RNN, GRU and LSTM, unrolled over their steps. Every step calls the same few kernels."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunefarm.ir.graph import Node, Unsupported, constant, transpose, where
from tunefarm.ir.operators.arithmetic import clip as clipped
from tunefarm.ir.operators.arithmetic import tanh
from tunefarm.ir.operators.layers import matmul, plus, swapped
from tunefarm.ir.operators.moving import full, narrowed, row, split, squeeze, stack, unsqueeze
from tunefarm.ir.operators.quantizing import dequantize, dynamic_range, quantize
from tunefarm.models.onnx_operators.arithmetic import UNARY
from tunefarm.models.onnx_operators.table import MICROSOFT, converts, filled, integer

Function = Callable[[Node], Node]
_ACTIVATIONS = {name.lower(): each for name, each in UNARY.items()} | {
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: tanh(x * beta) * alpha,
}


@dataclass(frozen=True, eq=False)
class _Direction:
    """The weights of one direction. `recurrent` is [hidden, gates * hidden]."""

    recurrent: Node
    bias: Node | None
    peepholes: Node | None
    activations: Sequence[Function]
    product: Callable[[Node, Node], Node]

    def gates(self, values: Node, count: int) -> list[Node]:
        return split(values, -1, [values.shape[-1] // count] * count)


Cell = Callable[[_Direction, Node, list[Node]], list[Node]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Function]:
    left = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise Unsupported(f"it has the activation {name!r}")
        taken = inspect.signature(function).parameters
        yield partial(function, **{n: left[n].pop(0) for n in left if n in taken and left[n]})


def _unrolled(
    cell: Cell,
    usual: Sequence[str],
    x: Node,
    weights: Sequence[Node | None],
    lengths: Node | None,
    starts: Sequence[Node | None],
    product: Callable[[Node, Node], Node] = matmul,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int = 0,
    output_sequence: int = 0,
) -> list[Node]:
    """`weights` are W, R, B and P. Gives every step's hidden state, and then the last of each state."""
    if layout:
        x, starts = transpose(x, (1, 0, 2)), [each and transpose(each, (1, 0, 2)) for each in starts]
    steps, ways = integer(x.shape[0], "number of steps"), 1 + (direction == "bidirectional")
    functions = list(_activations(activations or [*usual] * ways, activation_alpha, activation_beta))
    sequences, ends = [], []
    for way in range(ways):
        inner, recurrent, bias, peepholes = (each and _of_direction(each, way) for each in weights)
        assert inner is not None and recurrent is not None
        biases = split(bias, 0, [inner.shape[0]] * 2) if bias else [None, None]
        own = _Direction(swapped(recurrent), biases[1], peepholes, functions[way * len(usual) :], product)
        inputs = plus(product(x, swapped(inner)), biases[0])
        blank = full((x.shape[1], recurrent.shape[1]), 0, x.dtype)
        state, hidden = [_of_direction(each, way) if each else blank for each in starts], {}
        for step in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            new = cell(own, row(inputs, step), state)
            is_live = unsqueeze(lengths, 1) > step if lengths else constant(True)
            state = [where(is_live, one, old) for one, old in zip(new, state, strict=True)]
            hidden[step] = where(is_live, new[0], 0)
        sequences.append(stack((hidden[step] for step in range(steps)), 0))
        ends.append([where(unsqueeze(lengths, 1) > 0, each, 0) for each in state] if lengths else state)
    every = stack(sequences, 1)
    return [
        transpose(every, (2, 0, 1, 3)) if layout else every,
        *(stack(n, layout) for n in zip(*ends, strict=True)),
    ]


def _of_direction(x: Node, way: int) -> Node:
    if x.op == "dequantize":  # Its parts are sliced, so that the products stay those of integers.
        return dequantize(*(_of_direction(each, way) for each in x.inputs))
    return squeeze(narrowed(x, 0, way, 1), 0)


def _limited(x: Node, limit: float | None) -> Node:
    return x if limit is None else clipped(x, -limit, limit)


@converts("RNN")
def _rnn(x: Node, *given: Node | None, clip: float | None = None, **options: Any) -> list[Node]:
    def cell(way: _Direction, inputs: Node, state: list[Node]) -> list[Node]:
        return [way.activations[0](_limited(plus(matmul(state[0], way.recurrent), way.bias) + inputs, clip))]

    w, r, b, lengths, start = filled(given, 5)
    return _unrolled(cell, ["Tanh"], x, [w, r, b, None], lengths, [start], **options)


@converts("GRU")
def _gru(
    x: Node, *given: Node | None, clip: float | None = None, linear_before_reset: int = 0, **options: Any
) -> list[Node]:
    def cell(way: _Direction, inputs: Node, state: list[Node]) -> list[Node]:
        (h,), (f, g, *_), own = state, way.activations, way.gates(inputs, 3)
        if linear_before_reset:
            z, r, fed = way.gates(plus(matmul(h, way.recurrent), way.bias), 3)
            fed = f(_limited(r + own[1], clip)) * fed
        else:
            if way not in parts:
                biases = way.gates(way.bias, 3) if way.bias else [None] * 3
                parts[way] = list(zip(way.gates(way.recurrent, 3), biases, strict=True))
            z, r = (plus(matmul(h, matrix), bias) for matrix, bias in parts[way][:2])
            fed = plus(matmul(f(_limited(r + own[1], clip)) * h, parts[way][2][0]), parts[way][2][1])
        kept = f(_limited(z + own[0], clip))
        return [(1 - kept) * g(_limited(fed + own[2], clip)) + kept * h]

    parts: dict[_Direction, list[tuple[Node, Node | None]]] = {}
    w, r, b, lengths, start = filled(given, 5)
    return _unrolled(cell, ["Sigmoid", "Tanh"], x, [w, r, b, None], lengths, [start], **options)


@converts("LSTM")
def _lstm(
    x: Node, *given: Node | None, clip: float | None = None, input_forget: int = 0, **options: Any
) -> list[Node]:
    def cell(way: _Direction, inputs: Node, state: list[Node]) -> list[Node]:
        (h, c), (f, g, squash, *_) = state, way.activations
        sums = way.gates(plus(way.product(h, way.recurrent), way.bias) + inputs, 4)
        peepholes = way.gates(way.peepholes, 3) if way.peepholes else None

        def gate(n: int, memory: Node) -> Node:  # Input, output and forget, in that order.
            return f(_limited(plus(sums[n], peepholes[n] * memory if peepholes else None), clip))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(_limited(sums[3], clip))
        return [gate(1, c) * squash(c), c]

    w, r, b, lengths, h, c, p = filled(given, 7)
    return _unrolled(cell, ["Sigmoid", "Tanh", "Tanh"], x, [w, r, b, p], lengths, [h, c], **options)


@converts(f"{MICROSOFT}DynamicQuantizeLSTM")
def _quantized_lstm(x: Node, *given: Any, **options: Any) -> list[Node]:
    def real(values: Node, *parameters: Node) -> Node:
        return dequantize(
            swapped(values),
            *(each if each.rank == 3 else unsqueeze(each, *range(each.rank, 3)) for each in parameters),
        )

    def product(a: Node, b: Node) -> Node:
        scale, zero = dynamic_range(a)
        return matmul(dequantize(quantize(a, scale, zero), scale, zero), b)

    return _lstm(
        x, real(given[0], *given[7:9]), real(given[1], *given[9:11]), *given[2:7], product=product, **options
    )
