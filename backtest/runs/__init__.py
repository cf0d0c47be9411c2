"""`run` and `sweep`: backtests of parameter sets that the user chooses, with pandas inputs and results."""
