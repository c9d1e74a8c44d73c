"""Receives and unzips a request's body, within the limits."""

from __future__ import annotations

import asyncio
import zlib
from contextlib import suppress

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.serving.calls import Context
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.serving.status import too_large

_GZIP = 16 + zlib.MAX_WBITS


async def receive(request: web.BaseRequest, limit: int, scheduler: Scheduler, context: Context) -> bytes:
    """Reads the body. Only what has come counts towards the queue, so a slow client takes no room from others."""
    content = request.content
    try:
        if content.is_eof():
            return _counted(content.read_nowait(), limit, scheduler, context)
        if (request.content_length or 0) > limit:
            raise too_large("the body", limit)
        chunks = []
        async with asyncio.timeout(context.time_left()):
            if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # or aiohttp would take the response for begun
            while chunk := await content.readany():
                chunks.append(_counted(chunk, limit, scheduler, context))
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise InvalidArgumentError("the body is cut short, or its chunks are malformed") from None
    return b"".join(chunks)


def _counted(chunk: bytes, limit: int, scheduler: Scheduler, context: Context) -> bytes:
    if context.held_bytes + len(chunk) > limit:
        raise too_large("the body", limit)
    scheduler.hold(context, len(chunk))
    return chunk


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding.lower() not in ("gzip", "x-gzip"):
        raise InvalidArgumentError(f"the Content-Encoding {encoding!r} is not supported", hint="use gzip")
    stream = zlib.decompressobj(_GZIP)
    with suppress(zlib.error):
        if len(unzipped := stream.decompress(body, limit + 1)) > limit:
            raise too_large("the unzipped body", limit)
        if stream.eof and not stream.unused_data:
            return unzipped
    raise InvalidArgumentError("the body is not one whole gzip stream")
