"""`jaxbo.GP`: regression on any number of rows, from NumPy to NumPy. `Bayes` does not use this package.

A fit starts in `regression`, and passes through these modules in order:

1. `inputs` converts the user's arrays and tables to float64.
2. `traced_kernel` takes a snapshot of any user-defined kernel.
3. `scaling` scales the priors to the data.
4. `training` chooses the device, finds the hyperparameters, and returns a solver.
5. `solver` (exact) or `inducing_solver` (approximate, with its algebra in `inducing`) then predicts.

`programs` compiles and runs the JAX functions of all of them.
"""
