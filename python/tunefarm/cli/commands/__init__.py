"""One module a command. Each has a function or an application of its own name, and defers heavy imports."""
