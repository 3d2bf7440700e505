"""What is handed out: entry points, headers, libraries, and loading them."""
