"""What the frameworks' operators have in common, built from the graph's primitives."""
