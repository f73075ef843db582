"""Partial shapes: tracing a function when some sizes are not known until the graph is called."""
