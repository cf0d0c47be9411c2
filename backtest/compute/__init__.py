"""Compilation of a strategy with the engine, and its execution on cores, GPUs and remote workers."""
