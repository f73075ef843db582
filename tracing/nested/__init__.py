"""The ops that hold other code: branches, loops, and users' own kernels and gradients."""
