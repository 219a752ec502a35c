"""The options of the key `posterior`. Each has a section of keys under its own name."""

from iclscope.posteriors.base import PosteriorConfig
from iclscope.posteriors.ensemble import EnsembleConfig
from iclscope.posteriors.ivon_posterior import IVONConfig
from iclscope.posteriors.laplace import LaplaceConfig

POSTERIORS: dict[str, type[PosteriorConfig]] = {
    "ivon": IVONConfig,
    "laplace": LaplaceConfig,
    "ensemble": EnsembleConfig,
}
