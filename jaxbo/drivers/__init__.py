"""Running a whole search in one call: `optimize` for a Python objective, `map_seeds` for a traceable one."""
