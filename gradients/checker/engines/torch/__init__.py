"""The engine for PyTorch functions and modules. It is imported only for `engine="torch"`.

The modules:
    engine          runs the function f, and differentiates it with autograd
    call            finds the parameters and the custom ops that f uses
    observer        watches one run of f, op by op
    caller_state    saves and restores the tensors, modules and generators that f uses
    autograd_graph  walks the graph that autograd records
    casts           recognizes f's casts to narrow dtypes, and overrides them
    tensors         converts and copies tensors, keeping their strides, sparsity and class
"""
