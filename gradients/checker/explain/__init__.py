"""Explains a wrong derivative: which entry is wrong, what the mistake is, and which op makes it.

findings   puts the records of `judge/` into the words and numbers of a report; start here
bisection  narrows a mismatch in a large input down to one entry
diagnosis  names the kind of mistake, such as a flipped sign or a missing transpose
blame      finds the custom op at fault in a model
matrices   adds what is particular to a matrix input, or to a `jac` or a `hess`
"""
