"""`vmap`: a layer whose tensors stand for one example each, and a rule for each kind of op."""
