"""Meters: wall time under any interpreter, peak memory, cold compile time and instruction counts."""

# Each meter's name on the command line, and the key of its samples in MeasureResult.meters.
METERS = {"memory": "peak_memory_bytes", "compile": "compile_seconds", "instructions": "instructions"}
