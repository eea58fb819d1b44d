"""One piece of work at each level: NumPy, a loop-style kernel, a context kernel, a library task, and the peers.

`COMPILES = False` marks those for which torch.compile would only make the call that eager PyTorch makes.
"""
