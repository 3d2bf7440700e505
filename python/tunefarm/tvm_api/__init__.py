"""The only package that imports TVM or spells its names."""
