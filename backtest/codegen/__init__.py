"""Generating a CUDA kernel from a traced JAX function, with one thread for each row of its inputs.

It knows nothing of trading. `kernel.generate_kernel` is the entry point, and `cuda` compiles and launches.
"""
