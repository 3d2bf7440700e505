"""Programs for whatever is not a contraction: element-wise work, data movement and reductions."""
