"""Deciding what is stored, what is fused, and how each loop nest runs."""
