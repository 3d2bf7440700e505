"""The knobs. Most scale an analytic choice, so one value suits every stage and every size."""

from typing import Any

from tunefarm.codegen.parts import Config

KNOBS: dict[str, list[Any]] = {
    "vector_scale": [0.25, 0.5, 1, 2],  # Vectors that are worked on at once.
    "row_scale": [0.25, 0.5, 1, 2],  # Rows that are reduced at once.
    "block_scale": [0.25, 0.5, 1, 2, 4, 16],  # Rows that pass through all the stages together.
    "depth_scale": [0.5, 1, 2, 8],  # Rows that a reduction of columns reads at once.
    "span_scale": [0.0625, 0.25, 1, 4, 64],  # The width of a transpose's strips.
    "width_scale": [0.5, 1],  # Lanes in a vector.
    "separable": [0, 1],  # Whether a window is reduced one axis at a time.
    "prefetch": [0, 1],
    "parallel": [0, 1],
}


class Choices:
    """Reads a configuration, and notes in `first` the knobs that were asked for."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.first: dict[str, Any] = {}

    def scaled(self, knob: str, analytic: int) -> int:
        self.first[knob] = 1
        return max(int(analytic * self.config.get(knob, 1)), 1)

    def switch(self, knob: str, analytic: bool) -> bool:
        return bool(self.config.get(knob, self.first.setdefault(knob, int(analytic))))
