"""Writes the log: one line for each event, with nothing of any request in it."""

from __future__ import annotations

import logging
import sys
from datetime import UTC, datetime

from tensorkiln.errors import escaped
from tensorkiln.serving.status import described


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Other libraries quote what they were sent in their arguments, in later lines and in exceptions.
        is_ours = record.name == "tensorkiln"
        text = record.getMessage() if is_ours else f"{record.name}: " + str(record.msg).partition("\n")[0].split("(")[0]
        if record.exc_info and (error := record.exc_info[1]):
            text += f": {described(error)}"
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return f"{moment} {record.levelname} [{record.process}] {escaped(text)}"


def start() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_OneLine())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tensorkiln").setLevel(logging.INFO)
    # It reports each malformed request, which the client has been told of already.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
