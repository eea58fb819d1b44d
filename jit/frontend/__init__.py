"""Python function -> typed IR, by interpreting its syntax over compile-time and run-time values."""

from hybrid.jit.frontend.translator import translate

__all__ = ["translate"]
