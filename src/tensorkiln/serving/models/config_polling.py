"""Reads the model configuration file again and again."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import NoReturn

from tensorkiln.errors import OpError
from tensorkiln.serving.config import ModelConfig, models_of
from tensorkiln.serving.models.manager import Manager
from tensorkiln.serving.options import Options

_log = logging.getLogger("tensorkiln")


def poll_config_file(manager: Manager, options: Options, applied: Mapping[str, ModelConfig]) -> NoReturn:
    """Applies the file whenever it has changed. One that is refused is tried again, but logged only once."""
    complaint = None
    while True:
        time.sleep(options.model_config_file_poll_wait_seconds)
        try:
            if (configs := models_of(options)) != applied:
                manager.reload(configs, wait=False)
                _log.info("Applied the configuration in %s", options.model_config_file)
            applied, complaint = configs, None
        except OpError as error:
            if complaint != (complaint := str(error)):
                _log.error("The configuration stays as it was: %s", complaint)
