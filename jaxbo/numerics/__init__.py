"""Array algorithms that are independent of search spaces and models."""
