"""Programs for sums of products: matrix products, convolutions and their like."""
