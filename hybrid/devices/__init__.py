"""Where plans run. Outside this package, nothing asks which device it has."""
