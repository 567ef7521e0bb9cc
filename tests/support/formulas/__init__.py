"""The norms and their gradients, written apart from normops' own formulas, on values that carry an error bound.

Each tensor argument is a `Bounded` that broadcasts against the input. Each norm gives its outputs by name, and a
function from their gradients to those of the arguments, which are yet to be summed over any broadcast dimension.
"""
