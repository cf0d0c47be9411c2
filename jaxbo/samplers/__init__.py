"""Samplers, which propose trials from the trial table. `jaxbo.core.search.Sampler` is the protocol."""
