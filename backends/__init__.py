"""The backends. Each is loaded through its entry point, on first use."""
