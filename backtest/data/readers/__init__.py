"""Convert the bytes of a file to a table of cells: a DataFrame whose columns are not yet interpreted."""
