"""The only package that imports TVM, with our workarounds for it."""
