"""One message for everything in a model that cannot be imported."""

from collections import defaultdict

from tunefarm.ir.graph import Mismatch, Unsupported
from tunefarm.support.errors import InputError

_MOST_NAMED = 5  # Nodes, for each operator and reason.
UNKNOWN = "there is no converter for it"


class Refused(InputError):
    nodes: list[str]


class Refusals:
    """The import goes on past an operator that it refuses, so that one run shows all there is to mend."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self.mismatches: list[Mismatch] = []

    def add(self, operator: str, node: str, error: Exception) -> None:
        reason = str(error).strip()[:300] or type(error).__name__
        self._nodes[
            operator, reason if isinstance(error, Unsupported) else f"it is not understood ({reason})"
        ][node] = None
        self.mismatches += [error] if isinstance(error, Mismatch) else []

    def require_none(self, model: str) -> None:
        lines = []
        for (operator, reason), nodes in self._nodes.items():
            others = len(nodes) - _MOST_NAMED
            names = ", ".join(map(repr, list(nodes)[:_MOST_NAMED])) + f" and {others} more" * (others > 0)
            lines.append(f"  {operator} ({names}): {reason}.")
        if lines:
            advice = "Export the model without them, or with constants for the inputs that decide shapes."
            error = Refused("\n".join([f"These operators of {model} are not supported:", *lines, advice]))
            error.nodes = [name for each in self._nodes.values() for name in each]
            raise error
