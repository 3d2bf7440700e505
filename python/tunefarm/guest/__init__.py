"""The program inside a stateful worker, and the code that it loads and measures there.

It runs under other interpreters, loaded from this folder under another name. So it keeps to Python 3.8,
the standard library and relative imports. NumPy and PyTorch are imported only for code that uses them.
"""
