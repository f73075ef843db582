"""Looking into a run: printing, checking, comparing, and running without changing state."""
