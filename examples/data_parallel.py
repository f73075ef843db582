"""Train on two processes at once, with a model that is written as if for a single process.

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
LEARNING_RATE = 0.05


def initial_params():
    rng = np.random.default_rng(0)
    shapes = {"hidden": (4, 16), "bias": (16,), "output": (16,)}
    return {name: 0.5 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def dataset():
    """Return the inputs and the targets of a small regression problem."""
    x = np.random.default_rng(1).standard_normal((256, 4), np.float32)
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1]


def loss(params, x, y):
    predicted = ua.tanh(x @ params["hidden"] + params["bias"]) @ params["output"]
    return ua.mean((predicted - y) ** 2)


@ua.function
def step(params, x, y):
    """Take a step of gradient descent. Return the new parameters, the loss and the gradients."""
    value, gradients = ua.value_and_grad(loss)(params, x, y)
    new_params = ua.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients)
    return new_params, value, gradients


def work(rank, address, steps, output):
    """Train as process number `rank`. The processes find each other at `address`."""
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=PROCESSES,
        process_id=rank,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
        coordinator_bind_address=address,  # by default it listens on every interface
    )
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    by_rows = NamedSharding(mesh, PartitionSpec("batch"))
    local_parts = [np.array_split(whole, PROCESSES)[rank] for whole in dataset()]
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in local_parts)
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
    """Return whether the processes would listen only on an address of this machine's loopback.

    JAX's CPU collectives always listen on the address that the host's name resolves to.
    """
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    *_, socket_address = found[0]
    return ipaddress.ip_address(socket_address[0]).is_loopback


def launch(arguments):
    """Start the processes on a free port, and stop them all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
    address = f"127.0.0.1:{port}"
    # JAX would send even this address through a proxy.
    env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    env["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, __file__, *arguments, "--address", address, "--rank"]
    workers = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(PROCESSES)]
    try:
        while True:
            codes = [worker.poll() for worker in workers]  # None for a process that is running
            if any(codes) or None not in codes:
                break
            time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(codes):
        sys.exit(f"the processes ended with {codes}")


def main(arguments):
    """Launch the processes, or train as one of them if `launch` has passed a `--rank`."""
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
