"""Data-parallel training on two processes, with a model that knows nothing of them.

Each process holds half of the batch. The halves are one sharded `jax.Array`, and XLA sums the
gradients across the processes.
"""

import argparse
import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import unified_api as ua

PROCESSES = 2


def initial_params():
    rng = np.random.default_rng(0)
    shapes = {"hidden": (4, 16), "bias": (16,), "output": (16,)}
    return {name: 0.5 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def dataset():
    x = np.random.default_rng(1).standard_normal((256, 4), np.float32)
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1]


def loss(params, x, y):
    predicted = ua.tanh(x @ params["hidden"] + params["bias"]) @ params["output"]
    return ua.mean((predicted - y) ** 2)


@ua.function
def step(params, x, y):
    value, gradients = ua.value_and_grad(loss)(params, x, y)
    return ua.tree.map(lambda p, g: p - 0.05 * g, params, gradients), value, gradients


def work(rank, address, steps, output):
    """What each process runs."""
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
        coordinator_bind_address=address,  # by default it listens on every interface
    )
    by_rows = NamedSharding(
        jax.make_mesh((jax.device_count(),), ("batch",)), PartitionSpec("batch")
    )
    mine = [np.array_split(whole, PROCESSES)[rank] for whole in dataset()]
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in mine)
    params = initial_params()
    with ua.ImmediateContext("jax"):
        for index in range(steps):
            params, value, gradients = step(params, x, y)
            value = value.item()
            if rank == 0 and (index % 20 == 0 or index == steps - 1):
                print(f"step {index:3}: loss {value:.4f}", flush=True)
        if rank == 0 and output:
            ua.save_state({"params": params, "gradients": gradients}, output)
    jax.distributed.shutdown()


def stays_on_loopback():
    """JAX's CPU collectives listen on the address of the host's name, and take no other."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    return ipaddress.ip_address(found[0][4][0]).is_loopback


def launch(arguments):
    """Start the processes on a free port, and stop them all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # JAX would send even this address through a proxy.
    env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, __file__, *arguments, "--address", address, "--rank"]
    workers = [
        subprocess.Popen([*command, str(rank)], env=env | {"JAX_PLATFORMS": "cpu"})
        for rank in range(PROCESSES)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(codes):
        sys.exit(f"the processes ended with {codes}")


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, help="a file for the last parameters and gradients")
    parser.add_argument(
        "--allow-host-address",
        action="store_true",
        help="run even if this host's name is not a loopback address",
    )
    parser.add_argument("--address", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.rank is not None:
        work(options.rank, options.address, options.steps, options.output)
    elif stays_on_loopback() or options.allow_host_address:
        launch(arguments)
    else:
        parser.error(
            "JAX's collectives would listen on the address of this host's name, which other "
            "machines may reach; map the name to 127.0.0.1, or pass --allow-host-address"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
