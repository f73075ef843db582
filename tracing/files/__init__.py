"""Graphs and checkpoints as safetensors files. docs/graphs.md specifies the format."""
