"""Our expressions, statements and graphs, as plain data. Nothing here loads TVM."""
