"""One callable for a workload that was tuned at several sizes."""

from collections.abc import Callable, Sequence
from typing import Any

from tunefarm.records.log import Best
from tunefarm.records.naming import label
from tunefarm.support.errors import InputError

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # Each array's type and shape; scalars are left out.


def _shapes_of(best: Best) -> Shapes:
    return tuple((dtype, tuple(shape)) for dtype, shape in best.workload.arguments if shape)


def _spelt(shapes: Shapes) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in shapes)


def are_sizes_of_one(winners: Sequence[Best]) -> bool:
    """Whether they are several, of one name, and can be told apart by their arguments."""
    names = {best.workload.name for best in winners}
    return len(names) == 1 and len(set(map(_shapes_of, winners))) == len(winners) > 1


class KernelsByShape:
    """Each size is loaded at its first call."""

    def __init__(self, winners: Sequence[Best], load: Callable[[Best], Callable[..., Any]]) -> None:
        self._winners, self._load = {_shapes_of(best): best for best in winners}, load
        self._loaded: dict[Shapes, Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"<kernels for {'; '.join(label(best.workload) for best in self._winners.values())}>"

    def __call__(self, *values: Any) -> Any:
        shapes = tuple((str(each.dtype), tuple(each.shape)) for each in values if getattr(each, "shape", ()))
        if shapes not in self._loaded:
            if shapes not in self._winners:
                held = "".join(
                    f"\n  {label(best.workload)}: {_spelt(own)}" for own, best in self._winners.items()
                )
                raise InputError(
                    f"The log has no kernel for the arguments ({_spelt(shapes)}). "
                    f"Tune that size into it, or use one of:{held}"
                )
            self._loaded[shapes] = self._load(self._winners[shapes])
        return self._loaded[shapes](*values)
