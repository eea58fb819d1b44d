"""The compiler: Python function -> typed IR -> source text. It knows no graph and no device.

Nothing in this package is public API; `hybrid` re-exports what users need.
"""
