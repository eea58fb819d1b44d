"""The built-in providers. They use Hybrid's public names only, and Hybrid finds them through entry points."""
