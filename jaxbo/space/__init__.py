"""Search spaces: parameters, the conditions that activate them, and constraints between them."""
