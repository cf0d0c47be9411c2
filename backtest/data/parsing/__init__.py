"""Convert a table of cells to numeric columns on ascending timestamps."""
