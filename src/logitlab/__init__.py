"""From a labeled table to a validated, tracked and registered softmax or logistic model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logitlab.errors import TrainingWarning, UserError

if TYPE_CHECKING:
    from logitlab.api import Trained, evaluate, load, train, tune
    from logitlab.estimator import Classifier

__all__ = [
    "Classifier",
    "Trained",
    "TrainingWarning",
    "UserError",
    "evaluate",
    "load",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import the API lazily, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'logitlab' has no attribute {name!r}")
    module_name = "logitlab.estimator" if name == "Classifier" else "logitlab.api"
    return getattr(import_module(module_name), name)


def __dir__() -> list[str]:
    return __all__
