"""Priors, for ``prior=`` in `mlmap.regress` and ``log_prior=`` in `mlmap.fit`."""

from mlmap.priors.densities import ElasticNet, Jeffreys, Laplace, Normal, Prior, StudentT

__all__ = ["ElasticNet", "Jeffreys", "Laplace", "Normal", "Prior", "StudentT"]
