"""Starts the server, and drains it on SIGTERM."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

import uvloop

from tensorkiln.errors import OpError
from tensorkiln.serving import children, config, logs, metrics, workers
from tensorkiln.serving.config import BatchingParameters, ModelConfig
from tensorkiln.serving.models.config_polling import poll_config_file
from tensorkiln.serving.models.loading import Loader
from tensorkiln.serving.models.manager import Manager
from tensorkiln.serving.options import Options
from tensorkiln.serving.rest.server import RestServer
from tensorkiln.serving.rpc.server import GrpcServer
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.serving.threads import Threads
from tensorkiln.serving.workers import Worker
from tensorkiln.support.target import usable_cpus

_log = logging.getLogger("tensorkiln")
_DRAIN_POLL_SECONDS = 0.01
# Decoding JSON makes many lists and no cycles, and Python's default of 700 would search them again and again.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000

MakeLoader = Callable[[Options, int, BatchingParameters | None], Loader]


def main(options: Options, make_loader: MakeLoader = Loader) -> NoReturn:
    logs.start()
    if options.ignored:
        _log.warning("These flags have no effect here: %s", ", ".join(f"--{name}" for name in options.ignored))
    for port in filter(None, (options.port, options.rest_api_port)):
        workers.require_free_port(options.host, port)
    if (count := options.workers or usable_cpus()) > 1:
        children.exit_now(workers.supervise(partial(_work, make_loader), options, count))
    _work(make_loader, options, Worker())


def _work(make_loader: MakeLoader, options: Options, worker: Worker) -> NoReturn:
    logs.start()
    gc.freeze()  # The libraries stay for good, and need not make each collection longer.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        uvloop.new_event_loop().run_until_complete(_serve(options, worker, make_loader))
    except OpError as error:
        _log.error("Failed to start server. Error: %s", error)
        children.exit_now(1)
    children.exit_now(0)


async def _serve(options: Options, worker: Worker, make_loader: MakeLoader) -> None:
    loop, cpus = asyncio.get_running_loop(), max(usable_cpus() // worker.count, 1)
    configs, metrics_path = config.models_of(options), config.metrics_path(options)
    batching_file = Path(options.batching_parameters_file) if options.batching_parameters_file else None
    batching = config.batching_parameters(batching_file) if options.enable_batching else None
    threads = options.tensorflow_intra_op_parallelism or options.tensorflow_session_parallelism or cpus
    manager = Manager(configs, make_loader(options, threads, batching), options)
    counts = metrics.Metrics()
    callers = max(options.rest_api_num_threads, options.grpc_max_threads) or max(2 * cpus, 4)
    scheduler = Scheduler(options, callers, counts if metrics_path else None)
    reload_here = partial(manager.reload, wait=True)

    def reload(configs: Mapping[str, ModelConfig]) -> None:
        reload_here(configs)
        for outcome in worker.ask_others("reload", configs):
            if isinstance(outcome, OpError):
                raise outcome

    def metrics_page() -> bytes:
        others = [cast(metrics.Counts, x) for x in worker.ask_others("counts") if not isinstance(x, OpError)]
        return metrics.page([counts.snapshot(), *others], manager.all_statuses())

    servers: list[GrpcServer | RestServer] = []
    if options.port or (options.grpc_socket_path and not worker.index):
        servers.append(GrpcServer(options, worker, manager, scheduler, reload))
    if options.rest_api_port:
        servers.append(RestServer(options, worker, manager, scheduler, metrics_path, metrics_page))

    # As in TensorFlow Serving, the ports open only once the models are there, which many probes rely on.
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, children.exit_now, 0)
    worker.answer({"reload": reload_here, "counts": counts.snapshot})
    if options.model_config_file and options.model_config_file_poll_wait_seconds > 0:
        threading.Thread(target=poll_config_file, args=[manager, options, configs], daemon=True).start()
    await Threads(1).run(manager.start)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    for server in servers:
        await server.start()
    await stopping.wait()
    await _drain(options, scheduler, servers)


async def _drain(options: Options, scheduler: Scheduler, servers: list[GrpcServer | RestServer]) -> None:
    _log.info("Draining, with %d requests in flight", scheduler.in_flight)
    scheduler.is_draining = True
    for server in servers:
        await server.announce_shutdown()
    await asyncio.sleep(options.drain_delay_seconds)
    for server in servers:
        server.stop_accepting()
    with suppress(TimeoutError):
        async with asyncio.timeout(options.drain_timeout_seconds):
            while scheduler.in_flight:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
    unanswered = scheduler.in_flight
    await asyncio.gather(*(server.close() for server in servers))
    _log.info("Stopped, with %d requests unanswered", unanswered)
