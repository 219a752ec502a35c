"""When a model starts to learn in context, which predictor it has become, and how sure it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iclscope.version import __version__ as __version__

if TYPE_CHECKING:
    from iclscope.auditing.audit import Audit, audit
    from iclscope.monitor.monitor import Monitor
    from iclscope.monitor.reading import Reading
    from iclscope.posteriors.ensemble import Ensemble
    from iclscope.posteriors.ivon import IVON
    from iclscope.posteriors.laplace import LastLayerLaplace
    from iclscope.prompts import Layout
    from iclscope.training.loading import load_model, load_readings
    from iclscope.uncertainty import Uncertainty, decompose

__all__ = [
    "IVON",
    "Audit",
    "Ensemble",
    "LastLayerLaplace",
    "Layout",
    "Monitor",
    "Reading",
    "Uncertainty",
    "audit",
    "decompose",
    "load_model",
    "load_readings",
]

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "Audit": "auditing.audit",
    "Ensemble": "posteriors.ensemble",
    "IVON": "posteriors.ivon",
    "LastLayerLaplace": "posteriors.laplace",
    "Layout": "prompts",
    "Monitor": "monitor.monitor",
    "Reading": "monitor.reading",
    "Uncertainty": "uncertainty",
    "audit": "auditing.audit",
    "decompose": "uncertainty",
    "load_model": "training.loading",
    "load_readings": "training.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
