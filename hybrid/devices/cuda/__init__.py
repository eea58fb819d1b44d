"""The CUDA device. Importing it loads no NVIDIA package and makes no CUDA call."""
