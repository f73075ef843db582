"""How each library runs and differentiates a function."""
