"""Models beyond regression. Each is a likelihood handed to the same engine."""

from mlmap.models.crf import CRF
from mlmap.models.energy import EnergyModel
from mlmap.models.mixture import Mixture
from mlmap.models.pca import PCA
from mlmap.models.rbm import RBM

__all__ = ["CRF", "PCA", "RBM", "EnergyModel", "Mixture"]
