"""What a trace depends on: all the Python state that its function may read."""
