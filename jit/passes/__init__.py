"""IR -> IR, one job a module. `hybrid.jit.program` runs them in order."""
