"""The two modes of differentiation."""
