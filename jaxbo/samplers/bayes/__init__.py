"""Bayesian optimisation with a Gaussian process.

One proposal passes through these modules in order:

1. `observations` turns the trial table into training data, using the input and output `transforms`.
2. `surrogate` fits a Gaussian process to each goal and limit, and builds the acquisition function.
3. `maximizer` finds the point that maximises the acquisition function.

`sampler` holds the settings and runs those stages. `batches` chooses several points from one fit, or points
for several goals. `importance` analyses finished trials, and takes no part in a proposal.
"""

from jaxbo.samplers.bayes.sampler import Bayes as Bayes
