"""torch.compile(f, backend="tunefarm"). Importing any of its modules loads PyTorch."""
