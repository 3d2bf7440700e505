"""The passes in order."""

from tunefarm.ir.graph import Graph
from tunefarm.models.passes.affine import with_folded_factors
from tunefarm.models.passes.integers import with_integer_contractions
from tunefarm.models.passes.layout import with_channels_last
from tunefarm.models.passes.simplifying import simplified


def optimised(graph: Graph) -> Graph:
    graph = graph.rewritten(with_integer_contractions).rewritten(simplified)
    return with_folded_factors(graph).rewritten(with_channels_last).rewritten(simplified)
