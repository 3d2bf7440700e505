"""A converter for each ONNX operator that has no definition in terms of others, or a poor one."""

from tunefarm.models.onnx_operators import (  # noqa: F401  Each adds to the table.
    arithmetic,
    control,
    fused,
    layers,
    moving,
    quantized,
    recurrent,
    resampling,
    windows,
)
