"""Lowered IR -> source text: one C-family printer, and a thin dialect for each target."""
