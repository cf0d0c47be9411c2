"""Gaussian processes.

The modules at this level are the core that `Bayes` uses: exact, traceable inference on tables of fixed size.
The subpackage `standalone` builds `jaxbo.GP` on them, for any number of rows and in the user's units.
"""
