"""Splitting a model into tasks, and compiling it with any of their configurations. This runs in a worker."""

import contextlib
import pickle
import platform
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array
from tunefarm.codegen.spaces import Match
from tunefarm.ir.graph import Graph
from tunefarm.kernels.tir import building, generated
from tunefarm.kernels.tir.kernel import UNTUNED
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models import exercising
from tunefarm.models.importing import Imported, imported
from tunefarm.models.kernel import space_of
from tunefarm.models.loaded import arrays_of
from tunefarm.models.parts import Case, Network, Part
from tunefarm.models.passes.grouping import find_groups
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.signature import NOTE, Input, Signature
from tunefarm.models.sources import Source
from tunefarm.protocol.requests import Problem
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import Config
from tunefarm.support import machine
from tunefarm.support.errors import InputError, SetupError, TunefarmError
from tunefarm.support.tools import run_tool
from tunefarm.tvm_api import compiler, relax_graph, scheduling, targets
from tunefarm.tvm_api.functions import by_name, estimate_flops, normalised, same_function
from tunefarm.tvm_api.relax_import import input_tensors
from tunefarm.tvm_api.relax_reading import read_graph
from tunefarm.tvm_api.relax_writing import write_module

PLAIN_TVM = "TVM's plain loops"


class ModelCompiler:
    """Each kernel is compiled once for each configuration, so a later library costs little but a link."""

    def __init__(self, toolchain: Toolchain, folder: Path) -> None:
        self._toolchain, self._folder = toolchain, folder
        self._objects: dict[tuple[str, bytes], list[Path]] = {}
        self._parts: dict[str, Part] = {}  # By the name of each function that it stands for.
        self._module: Any = None
        self._target: targets.Target = {}

    def load(self, source: Source, target: targets.Target) -> Network:
        self._target = target = building.complete_target(target)
        if self._toolchain.compiler(target) is None:
            raise SetupError("A model for another architecture is linked here. Name a --cross-compiler.")
        model = imported(source)
        tensors = input_tensors(model.module)
        names = model.names or [name for name, *_ in tensors]
        inputs = tuple(Input(name, *each[1:]) for name, each in zip(names, tensors, strict=True))
        signature = Signature(inputs, target["num-cores"], compiler.cpu_features(target))
        examples = model.examples
        if source.examples is not None:
            given = source.examples
            examples = [signature.ordered(*((given, {}) if isinstance(given, list) else ((), given)))]
        with _named_failures():
            if graph := read_graph(model.module):
                ready = optimised(graph)
                module = write_module(ready, find_groups(ready), model.module)
                del ready
            module = relax_graph.legalised(module if graph else model.module, target, fuse=not graph)
            self._module = relax_graph.with_note(module, NOTE, msgspec.json.encode(signature))
            self._parts = _parts(self._module)
            cases, reference = self._cases(model, graph, signature, examples)
        here = machine.architecture(platform.machine()) == targets.machine_of(target)
        here = here and not signature.lacking_features()
        return Network(target, list(dict.fromkeys(self._parts.values())), cases, reference, here)

    def build(self, choices: Mapping[str, Config], path: Path) -> None:
        """Writes the library. A part that has no choice gets its analytic one."""
        objects, replacements = {}, {}
        with _named_failures(), tempfile.TemporaryDirectory(dir=self._folder) as folder:
            for name, part in self._parts.items():
                config = choices.get(part.name)
                objects[part] = self.compile(part.name, config)
                replacements[name] = relax_graph.Replacement(
                    part.symbol, partial(self.pack, part.name, config)
                )
            module = relax_graph.with_replacements(self._module, replacements)
            every = relax_graph.compile_objects(module, self._target, Path(folder), self._assembled)
            every += [each for own in objects.values() for each in own]
            shutil.move(self._toolchain.link(every, self._target, Path(folder)), path)

    def compile(self, name: str, config: Config | None) -> list[Path]:
        part, key = self._parts[name], (name, msgspec.json.encode(config))
        if key not in self._objects:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            with _named_failures():
                function = self._function(part, config)
                self._objects[key] = relax_graph.compile_kernel(function, part.symbol, self._target, folder)
        return self._objects[key]

    def pack(self, name: str, config: Config | None, position: int, array: Array) -> Array:
        space = self._space(self._parts[name])
        if space is None or not (config is None or generated.is_generated(config)):
            return array
        packed: Array = space.pack(space.first | (config or {}), position, array)
        return packed

    def packed(self, name: str, config: Config, arrays: Mapping[int, Array]) -> dict[int, Array]:
        """Those of a part's constants that the configuration does not take as they are."""
        packed = {position: self.pack(name, config, position, each) for position, each in arrays.items()}
        return {position: each for position, each in packed.items() if each is not arrays[position]}

    def _assembled(self, source: Path) -> Path:
        run_tool(self._toolchain.compiler(self._target), "-c", source.name, cwd=source.parent)
        return source.with_suffix(".o")

    def _space(self, part: Part) -> Match | None:
        return space_of(part.function, part.constants, msgspec.json.encode(self._target))

    def _function(self, part: Part, config: Config | None) -> Any:
        space, function = self._space(part), pickle.loads(part.function)
        if config == UNTUNED or (config is None and space is None):
            return function
        if config is None or generated.is_generated(config):
            return generated.generate(space, config or {})["main"]
        return (
            scheduling.Scheduler(compiler.as_module(function), self._target, None).apply(config).mod["main"]
        )

    def _cases(
        self, model: Imported, graph: Graph | None, signature: Signature, examples: list[list[Array]]
    ) -> tuple[list[Case], str]:
        bounds = exercising.index_bounds(graph) if graph else {}

        def answered(run: Callable[..., list[Array]]) -> list[tuple[list[Array], list[Array]]]:
            try:
                drawn = exercising.drawn_inputs(signature.inputs, bounds, run)
                pairs = [(each, run(*each)) for each in drawn]
            except Exception:
                if not examples:
                    raise
                pairs = []  # The model wants inputs of a kind that we cannot guess.
            pairs = [(each, run(*each)) for each in examples] + pairs
            pairs = [(each, list(map(np.asarray, outputs))) for each, outputs in pairs]
            return [pair for pair in pairs if not any((n != n).any() for n in pair[1])] or pairs

        pairs, name = [], model.framework
        if model.reference:
            try:
                pairs = answered(model.reference())
            except Exception as error:  # onnxruntime lacks some types, and returns no bfloat16.
                name = f"{PLAIN_TVM}, since {name} failed ({str(error).strip()[:200]})"
        if not pairs:
            main = relax_graph.runnable_here(model.module)
            pairs = answered(lambda *arrays: arrays_of(main(*arrays)))
            name = name if model.reference else PLAIN_TVM
        cases = []
        for inputs, outputs in pairs:
            arguments, blobs = exercising.described(inputs, outputs, exercising.tolerance_of(graph, outputs))
            problem = Problem(
                key=fingerprint("model", sorted(blobs), self._target),
                arguments=arguments,
                threads=signature.threads,
                machine=targets.machine_of(self._target),
                cpu_features=signature.cpu_features,
            )
            cases.append(Case(problem, blobs))
        return cases, name


@contextlib.contextmanager
def _named_failures() -> Iterator[None]:
    try:
        yield
    except TunefarmError:
        raise
    except Exception as error:
        raise InputError(f"TVM cannot compile and run the model: {str(error).strip()[:1000]}") from error


def _parts(module: Any) -> dict[str, Part]:
    """Equal functions with constants in the same places are one part."""
    functions, calls = by_name(module), relax_graph.constant_arguments(module)
    by_hash: dict[tuple[int, tuple[int, ...]], list[list[str]]] = defaultdict(list)
    for name in calls:
        constants = tuple(sorted(set.intersection(*calls[name])))
        groups = by_hash[compiler.program_hash(normalised(functions[name])), constants]
        if equals := next(
            (each for each in groups if same_function(functions[each[0]], functions[name])), None
        ):
            equals.append(name)
        else:
            groups.append([name])
    parts = {}
    for (_, constants), groups in by_hash.items():
        for names in groups:
            function = normalised(functions[names[0]])
            flops = estimate_flops(compiler.as_module(function)) or 0.0
            part = Part(
                names[0], sum(len(calls[each]) for each in names), constants, flops, pickle.dumps(function)
            )
            parts.update(dict.fromkeys(names, part))
    return parts
