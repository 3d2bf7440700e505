"""From a source to our graph, with the framework that can vouch for its answers."""

import pickle
from pathlib import Path

from tunefarm.models.imported import Imported, Reference
from tunefarm.models.sources import Source

PLAIN_TVM = "TVM's plain loops"


def imported(source: Source) -> Imported:
    if source.kind == "onnx":
        from tunefarm.models import onnx_reading

        return onnx_reading.read(source)
    if source.kind == "torch":
        from tunefarm.models import torch_reading

        return torch_reading.read(source)
    return _from_relax(source)


def _from_relax(source: Source) -> Imported:
    """A Relax module's own framework is TVM, without any of our passes."""
    from tunefarm.models.dimensions import require_sizes
    from tunefarm.tvm_api import relax_reading

    module = pickle.loads(Path(source.path).read_bytes())
    require_sizes(relax_reading.dynamic_dimensions(module), source.sizes)
    graph = relax_reading.read_graph(module, source.sizes)
    names = [f"output_{n}" for n in range(len(graph.results))]
    return Imported(
        graph, names, Reference(PLAIN_TVM, relax_reading.in_plain_loops(module), checks_indices=False)
    )
