"""A Llama-architecture language model, for generate.py."""
