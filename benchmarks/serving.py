"""Measures `tensorkiln serve` over REST and gRPC on loopback, beside three baselines.

    python benchmarks/serving.py [--clients N] [--seconds S] CASE [CASE ...]

Each client repeats the case's first step, and waits for its answer. The baselines are TensorFlow behind the same
server; an empty handler on the same libraries; and direct calls, from one thread or from as many as there are clients,
whichever is faster. Every answer is checked once first.
"""

import argparse
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorkiln
from callers import measure
from harness import cases, clients

PROTOCOLS = {"REST": clients.Rest, "gRPC": clients.Grpc}
SERVERS = {
    "tensorkiln": ("-m", "tensorkiln", "serve"),
    "TensorFlow": ("-m", "harness.servers", "tensorflow"),
    "empty": ("-m", "harness.servers", "empty"),
}


class Case:
    def __init__(self, folder):
        spec, arrays = cases.read_case(folder)
        step = spec["steps"][0]
        self.name, self.model, self.signature = folder.name, folder.absolute() / spec["model"], step["signature"]
        self.inputs, self.expected = (
            {key: cases.read_value(x, arrays) for key, x in step[side].items()} for side in ("feeds", "expect")
        )
        self.tolerance = spec.get("tolerance")

    def check(self, outputs):
        for key, expected in self.expected.items():
            if wrong := cases.mismatch(outputs[key], expected, self.tolerance):
                sys.exit(f"{self.name}: the output {key} is wrong: {wrong}")


class Result(NamedTuple):
    rate: float
    p50: float
    p99: float
    cpu: float  # of the server, for each request


def result_of(latencies, seconds, cpu):
    return Result(len(latencies) / seconds, *1e3 * np.percentile(latencies, [50, 99]), 1e3 * cpu / len(latencies))


def cpu_seconds(pid):
    """Of a process and its children."""
    own = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    children = Path(f"/proc/{pid}/task/{pid}/children")
    return own / os.sysconf("SC_CLK_TCK") + sum(
        map(cpu_seconds, children.read_text().split() if children.exists() else [])
    )


@contextmanager
def running(arguments, environment, flags):
    """Starts a server, and yields its process and its port for each protocol."""
    with ExitStack() as stack:
        ports = {x: stack.enter_context(socket.create_server((clients.HOST, 0))).getsockname()[1] for x in PROTOCOLS}
    command = [sys.executable, *arguments, f"--port={ports['gRPC']}", f"--rest_api_port={ports['REST']}", *flags]
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen(command, cwd=Path(__file__).parent, env=os.environ | environment, stderr=log)
        try:
            while not is_listening(ports["REST"]):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"the server ended:\n{log.read()}")
                time.sleep(0.05)
            yield process, ports
        finally:
            process.terminate()
            process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex((clients.HOST, port))


def write_config(folder, chosen):
    for case in chosen:
        (folder / case.name).mkdir()
        (folder / case.name / "1").symlink_to(case.model)
    entries = " ".join(f'config {{ name: "{case.name}" base_path: "{folder / case.name}" }}' for case in chosen)
    (folder / "models.conf").write_text(f"model_config_list {{ {entries} }}")
    return folder / "models.conf"


def time_server(name, process, ports, chosen, options):
    """Yields the key and the result of each case over each protocol."""
    for case in chosen:
        for protocol, port in ports.items():
            client = PROTOCOLS[protocol](port, case.name, case.signature, case.inputs)
            if name != "empty":
                case.check(client.answer(case.expected))
            client.latencies(options.clients, options.seconds / 10)
            start, cpu = time.perf_counter(), cpu_seconds(process.pid)
            latencies = client.latencies(options.clients, options.seconds)
            result = result_of(latencies, time.perf_counter() - start, cpu_seconds(process.pid) - cpu)
            print(case.name, protocol, name, f"{result.rate:.1f}", file=sys.stderr)
            yield (case.name, protocol, name), result


def time_direct_calls(case, options):
    with tensorkiln.load(case.model) as model:
        signature, rates = model.signatures[case.signature], []
        case.check(signature(case.inputs))
        for callers in (1, options.clients):
            measure(lambda: signature(case.inputs), callers, 0)
            rates.append(measure(lambda: signature(case.inputs), callers, options.seconds / 2)[0])
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+", help="folders, such as build/workloads/mlp_b1")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=2, help="for each server on each case and protocol")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--workers", type=int, default=1, help="tensorkiln's; the baselines have one")
    parser.add_argument("--onednn", action="store_true", help="in TensorFlow; a Keras network may then time out")
    options = parser.parse_args()
    environment = {"TF_ENABLE_ONEDNN_OPTS": str(int(options.onednn))}

    chosen, results = list(map(Case, options.cases)), {}
    direct = {case.name: time_direct_calls(case, options) for case in chosen}
    with tempfile.TemporaryDirectory() as folder:
        config = f"--model_config_file={write_config(Path(folder), chosen)}"
        for name in options.servers:
            flags = [config, f"--workers={options.workers if name == 'tensorkiln' else 1}"]
            with running(SERVERS[name], environment, flags) as (process, ports):
                results |= time_server(name, process, ports, chosen, options)
    show(results, direct, options.servers)


def show(results, direct, servers):
    print("| case | protocol | server | requests a second | p50, ms | p99, ms | server's CPU, ms | our rate over it |")
    print("| --- " * 8 + "|")
    for case, protocol in itertools.product(direct, PROTOCOLS):
        ours = results.get((case, protocol, "tensorkiln"))
        rows = {name: results[case, protocol, name] for name in servers} | {"direct calls": (direct[case],)}
        for name, (rate, *times) in rows.items():
            cells = [f"{rate:,.{0 if rate > 100 else 1}f}", *([f"{x:.3g}" for x in times] or [""] * 3)]
            ratio = f"{ours.rate / rate:.2f}" if ours and name != "tensorkiln" else ""
            print(f"| `{case}` | {protocol} | {name} | {' | '.join(cells)} | {ratio} |")


if __name__ == "__main__":
    main()
