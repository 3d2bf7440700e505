"""A subgraph's library: from the cache, or else exported and given to tune_model()."""

import contextlib
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.fx.traceback

from tunefarm._version import __version__
from tunefarm.builder.worker import ArtifactCache
from tunefarm.models.loaded import Model, load_model
from tunefarm.models.refusals import Refused
from tunefarm.records.lines import fingerprint
from tunefarm.support import cpu
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.machine import cache_folder

OPTIONS = ("time", "trials", "plateau", "seed", "strategy")
_MOST_CACHED_BYTES = 8 << 30
_logger = logging.getLogger("tunefarm")


@dataclass(frozen=True)
class Variant:
    """All that a library depends on besides its graph. Arguments are given by their places."""

    frozen: tuple[tuple[int, str], ...]  # The weights, with their digests.
    tensors: tuple[tuple[int, str, tuple[int | range, ...]], ...]
    extents: tuple[tuple[int, int, int], ...]  # Integers that are a tensor's extent: its place, and the axis.
    constants: tuple[tuple[int, str], ...]
    threads: int


class Refusal(msgspec.Struct, frozen=True):
    """`nodes` are those that must stay with PyTorch, if it is known which."""

    reason: str
    nodes: tuple[str, ...] = ()


def variants(
    inputs: Sequence[Any],
    arguments: Sequence[Any],
    frozen: Mapping[int, str],
    tensors: Sequence[int],
    threads: int,
) -> list[Variant]:
    """Those to try for a call: for ranges of the dimensions that Dynamo made dynamic, and then for its own
    sizes.
    """
    stand_ins = [each.meta["example_value"] for each in inputs]
    dynamic = {
        (at, axis): size.node.expr
        for at in tensors
        for axis, size in enumerate(stand_ins[at].shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols and arguments[at].shape[axis] > 1
    }

    def variant(ranged: Mapping[tuple[int, int], Any]) -> Variant:
        places = {formula: place for place, formula in reversed(list(ranged.items()))}
        scalars = [at for at in range(len(arguments)) if at not in frozen and at not in tensors]
        extents = {at: places[formula] for at in scalars if (formula := _formula(stand_ins[at])) in places}
        shapes = [
            (
                at,
                str(arguments[at].dtype),
                tuple(_span(n) if (at, axis) in ranged else n for axis, n in enumerate(arguments[at].shape)),
            )
            for at in tensors
        ]
        return Variant(
            tuple(frozen.items()),
            tuple(shapes),
            tuple((at, tensor, axis) for at, (tensor, axis) in extents.items()),
            tuple((at, repr(arguments[at])) for at in scalars if at not in extents),
            threads,
        )

    return list(dict.fromkeys([variant(dynamic), variant({})]))


def _formula(stand_in: Any) -> Any:
    return stand_in.node.expr if isinstance(stand_in, torch.SymInt) else None


def _span(size: int) -> range:
    """The same for most sizes that come together, and in every process."""
    span = range(2, 17)
    while size not in span:
        span = range(span.stop, max(4 * span[-1], 512) + 1)
    return span


def library(
    module: Any,
    outputs: Sequence[Any],
    arguments: Sequence[Any],
    variant: Variant,
    options: Mapping[str, Any],
) -> Model | Refusal:
    software = __version__, str(torch.__version__), str(torch.get_default_dtype()), cpu.model(), cpu.here()
    layouts = [(list(arguments[at].shape), str(arguments[at].dtype)) for at, _ in variant.frozen]
    names = [each.name for each in outputs]
    key = fingerprint(module.code, names, repr(variant), layouts, repr(sorted(options.items())), software)
    path = cache_folder() / "torch-v1" / f"{key}.so"
    with contextlib.suppress(OSError, InputError):
        os.utime(path)
        return load_model(path)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=Refusal)
    try:
        with torch.inference_mode(False), torch.no_grad():
            refusal = _built(
                _Exportable(module, outputs, arguments, variant), arguments, variant, options, path
            )
        if refusal is None:
            return load_model(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_bytes(msgspec.json.encode(refusal))
    except (OSError, SetupError) as error:  # The machine's fault, so another process tries again.
        refusal = Refusal(str(error))
    finally:
        ArtifactCache(path.parent, _MOST_CACHED_BYTES).trim()
    _logger.log(
        logging.INFO if refusal.nodes else logging.WARNING, "This stays with PyTorch: %s", refusal.reason
    )
    return refusal


class _Exportable(torch.nn.Module):  # type: ignore[misc]
    """Takes only the tensors that are not frozen.

    Each operator that it runs is marked with its node's name.
    """

    def __init__(
        self, module: Any, outputs: Sequence[Any], arguments: Sequence[Any], variant: Variant
    ) -> None:
        super().__init__()
        self._parts = module, outputs, variant, {at: arguments[at] for at, _ in variant.constants}
        for at, _ in variant.frozen:
            self.register_buffer(f"weight_{at}", arguments[at].detach().clone())

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        module, outputs, variant, constants = self._parts
        given = constants | {at: getattr(self, f"weight_{at}") for at, _ in variant.frozen}
        given |= {at: tensor for (at, _, _), tensor in zip(variant.tensors, tensors, strict=True)}
        given |= {at: given[tensor].shape[axis] for at, tensor, axis in variant.extents}
        values = {node: given[at] for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        versions = [each._version for each in (*tensors, *self.buffers())]
        for node in (each for each in module.graph.nodes if each.op.startswith("call")):
            ordered, named = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.fx.traceback.annotate({"origin": node.name}):
                if node.op == "call_method":
                    values[node] = getattr(ordered[0], node.target)(*ordered[1:], **named)
                else:
                    values[node] = node.target(*ordered, **named)
        if versions != [each._version for each in (*tensors, *self.buffers())]:
            raise InputError("The graph writes to its inputs.")
        return tuple(values[each] for each in outputs)


def _built(
    module: _Exportable, arguments: Sequence[Any], variant: Variant, options: Mapping[str, Any], path: Path
) -> Refusal | None:
    from tunefarm.models.tuning import tune_model

    examples = tuple(arguments[at].detach().clone() for at, _, _ in variant.tensors)
    spans = [
        {axis: each for axis, each in enumerate(shape) if isinstance(each, range)}
        for *_, shape in variant.tensors
    ]
    dynamic = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in spans)
    try:
        with torch.fx.traceback.preserve_node_meta(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, examples, dynamic_shapes=(dynamic,) if any(spans) else None)
        budget = options if options.keys() & {"time", "trials", "plateau"} else {**options, "trials": 0}
        tune_model(
            program, sizes=_sizes(program, spans), threads=variant.threads, output=path, force=True, **budget
        )
    except (OSError, SetupError):
        raise
    except Exception as error:
        return Refusal(str(error).strip()[:2000], tuple(error.nodes) if isinstance(error, Refused) else ())
    return None


def _sizes(program: Any, spans: Sequence[Mapping[int, range]]) -> dict[str, range]:
    """A range for each symbol, as far as the program allows it."""
    names, found = program.graph_signature.user_inputs, dict[Any, tuple[str, range]]()
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    for name, own in zip(names, spans, strict=True):
        for axis, span in own.items():
            if (formula := _formula(values[name].shape[axis])) is not None and formula.is_Symbol:
                limits = program.range_constraints[formula]
                allowed = range(int(max(span[0], limits.lower)), int(min(span[-1], limits.upper)) + 1)
                found.setdefault(formula, (f"{name}_{axis}", allowed))
    return dict(found.values())
