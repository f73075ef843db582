"""Scheduling: what is stored, what is fused, how each loop nest runs, and where buffers go.

The rules call the `scheduler`, which stores lazy arrays into `blocks` of steps. A block fuses its
stores (`fusion`), lets results overwrite what they replace (`buffer_reuse`), and has each nest's
loops chosen (`loop_planning`, `cost_model`). `tiling` plans matrix products. `inlining` and
`memory_planning` are passes over the finished steps, and `report` prints those steps.
"""
