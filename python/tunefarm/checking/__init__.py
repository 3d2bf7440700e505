"""Input sets, tolerances and comparing answers: arrays in, verdict out."""
