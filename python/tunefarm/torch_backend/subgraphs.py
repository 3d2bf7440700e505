"""A run of PyTorch's operators as a callable that picks a library for each call, or leaves it to PyTorch."""

import collections
import logging
import os
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.models.loaded import Model
from tunefarm.support.errors import InputError
from tunefarm.torch_backend import libraries
from tunefarm.torch_backend.libraries import Refusal, Variant
from tunefarm.torch_backend.weights import digest_of

_MOST_VARIANTS = 16  # Of one subgraph. Further ones are left to PyTorch.
_MOST_FROZEN = 4  # Sets of weights. From then on they are inputs, so that no change costs a compile.
_MOST_PLANS = 1024
_logger = logging.getLogger("tunefarm")


def value_of(node: Any) -> Any:
    """Dynamo's stand-in for its result."""
    return node.meta.get("example_value")


def storage_of(node: Any) -> int | None:
    value = value_of(node)
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return int(value.untyped_storage()._cdata) if is_dense else None


@dataclass(frozen=True)
class _Plan:
    """For arguments of one layout.

    `results` make each result from the arguments and the library's outputs.
    """

    model: Model
    tensors: list[int]
    results: list[Callable[[Sequence[Any], list[Any]], Any]]
    strides: list[tuple[int, ...] | None]  # For each output that PyTorch would not lay out in C order.


class Subgraph:
    """Its results have PyTorch's strides, and share memory with each other and the inputs as its do."""

    def __init__(
        self,
        module: Any,
        weights: Collection[str],
        options: dict[str, Any],
        split: Callable[[Any, Collection[str]], Callable[..., Any]],
    ) -> None:
        self._module, self._options, self._split = module, options, split
        self._inputs, self._results = (
            module.graph.find_nodes(op="placeholder"),
            module.graph.output_node().args[0],
        )
        self._weights = [at for at, each in enumerate(self._inputs) if each.name in weights]
        self._others = [at for at, each in enumerate(self._inputs) if each.name not in weights]
        self._owners = {storage_of(each): each for each in reversed(module.graph.nodes)}
        shared = collections.Counter(map(storage_of, (*self._inputs, *self._results)))
        # A result that shares memory is made as a view of the first tensor that had it.
        self._bases = [
            self._owners[own] if own and shared[own] > 1 else each
            for each in self._results
            for own in [storage_of(each)]
        ]
        self._outputs = list(
            dict.fromkeys(each for each in self._bases if each.op != "placeholder" and storage_of(each))
        )
        self._frozen: set[tuple[str, ...]] = set()
        self._models: dict[Variant, Model | Refusal] = {}
        self._plans: dict[Any, _Plan | None] = {}
        self._instead: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if self._instead:
            return self._instead(*arguments)
        is_frozen = len(self._frozen) <= _MOST_FROZEN
        digests = tuple([digest_of(arguments[at]) for at in self._weights]) if is_frozen else ()
        key = digests, torch.get_num_threads(), *[_layout(arguments[at]) for at in self._others]
        if (plan := self._plans.get(key)) is None and key not in self._plans:
            with self._lock:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                plan = self._plans[key] = self._plan(arguments, digests)
        if plan:
            try:
                arrays = plan.model(*[_as_array(arguments[at]) for at in plan.tensors])
            except InputError:  # Such as an index beyond its table, for which PyTorch has its own error.
                return self._module.forward(*arguments)
            outputs = list(map(_as_tensor, arrays, plan.strides))
            return [each(arguments, outputs) for each in plan.results]
        return (self._instead or self._module.forward)(*arguments)

    def _plan(self, arguments: Sequence[Any], digests: tuple[str, ...]) -> _Plan | None:
        self._frozen.add(digests)
        if len(self._frozen) > _MOST_FROZEN and digests:
            digests, self._models, self._plans = (), {}, {}
        frozen = dict(zip(self._weights, digests, strict=False))
        tensors = [
            at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor) and at not in frozen
        ]
        try:
            number = _evaluator([value_of(each) for each in self._inputs], arguments)
            results = [
                self._result(each, base, number)
                for each, base in zip(self._results, self._bases, strict=True)
            ]
            strides = [_strides(value_of(each), number, each not in self._results) for each in self._outputs]
        except (TypeError, ValueError) as error:
            _logger.info("A graph stays with PyTorch: %s", error)
            return None
        threads = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
        variants = (
            libraries.variants(self._inputs, arguments, frozen, tensors, threads) if self._outputs else []
        )
        for variant in variants:
            if variant not in self._models and len(self._models) < _MOST_VARIANTS:
                self._models[variant] = libraries.library(
                    self._module, self._outputs, arguments, variant, self._options
                )
            if isinstance(model := self._models.get(variant), Model):
                return _Plan(model, tensors, results, strides)
            if model and not {each.name for each in self._module.graph.nodes}.isdisjoint(model.nodes):
                self._instead = self._split(self._module, model.nodes)
                break
        return None

    def _result(
        self, node: Any, base: Any, number: Callable[[Any], int]
    ) -> Callable[[Sequence[Any], list[Any]], Any]:
        value, whole = value_of(node), value_of(base)
        if not isinstance(value, torch.Tensor):
            scalar = number(value)
            return lambda *_: scalar
        is_input = base.op == "placeholder"
        at = (self._inputs if is_input else self._outputs).index(base)
        if value is whole:
            return lambda arguments, outputs: (arguments if is_input else outputs)[at]
        if value.dtype != whole.dtype:
            raise ValueError("it returns a view of another type")
        _strides(whole, number, is_needed=not is_input)
        shape, strides = ([number(each) for each in part] for part in (value.shape, value.stride()))
        offset = number(value.storage_offset() - whole.storage_offset())

        def view(arguments: Sequence[Any], outputs: list[Any]) -> Any:
            tensor = (arguments if is_input else outputs)[at]
            return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

        return view


def _layout(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.storage_offset()
    return repr(argument)


def _evaluator(stand_ins: Sequence[Any], arguments: Sequence[Any]) -> Callable[[Any], int]:
    """Gives the value of a symbolic size in this call. It raises TypeError for anything else."""
    known: dict[Any, int] = {}
    for stand_in, argument in zip(stand_ins, arguments, strict=True):
        pairs = [(stand_in, argument)]
        if isinstance(argument, torch.Tensor):
            pairs = list(
                zip(*([*each.shape, *each.stride(), each.storage_offset()] for each in pairs[0]), strict=True)
            )
        known |= {size.node.expr: value for size, value in pairs if isinstance(size, torch.SymInt)}

    def number(size: Any) -> int:
        if type(size) not in (int, torch.SymInt):
            raise TypeError(f"it returns a {type(size).__name__}")
        return size if isinstance(size, int) else int(size.node.expr.xreplace(known))

    return number


def _strides(value: Any, number: Callable[[Any], int], is_needed: bool) -> tuple[int, ...] | None:
    """None where C order will do.

    It also stands in for a layout with gaps or repeats, unless that is needed.
    """
    shape, strides = ([number(each) for each in part] for part in (value.shape, value.stride()))
    like = torch.empty_strided(shape, strides, device="meta")
    is_dense = like.permute(sorted(range(like.ndim), key=like.stride, reverse=True)).is_contiguous()
    if is_needed and not is_dense:
        raise ValueError("it returns views of a tensor that is not dense")
    return tuple(strides) if is_dense and not like.is_contiguous() else None


def _as_array(tensor: Any) -> Array:
    if tensor.dtype == torch.bfloat16:
        return _as_array(tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    return np.from_dlpack(tensor.detach().resolve_neg())  # Its numpy() would forbid resizing it ever after.


def _as_tensor(array: Array, strides: tuple[int, ...] | None) -> Any:
    is_brain = array.dtype.itemsize == 2 and array.dtype.name == "bfloat16"
    tensor = (
        torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_brain else torch.from_numpy(array)
    )
    return (
        tensor
        if strides is None
        else torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
    )
