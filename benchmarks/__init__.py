"""Our speed and results beside the peers'. Run `python -m benchmarks --help`."""
