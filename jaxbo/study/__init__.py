"""Ask and tell from ordinary Python: NumPy in and out, around the compiled step of a `Search`."""
