"""A gradient's way to its parameter. `attach` is the one door from the operators to autograd."""
