"""Libraries that an installation may lack."""

from __future__ import annotations

import importlib
from types import ModuleType

from tensorkiln.errors import UnavailableError

_PROVIDERS = {
    "imagecodecs": "tensorkiln[image]",
    "simplejpeg": "tensorkiln[image]",
    "PIL.Image": "tensorkiln[image]",
    "h5py": "tensorkiln[keras]",
    "scipy.stats.qmc": "tensorkiln[sobol]",
    "sentencepiece": "tensorkiln[text]",
    "ray.data": "tensorkiln[ray]",
}


def library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"needs {module}", hint=f"run: pip install '{_PROVIDERS[module]}'") from error
