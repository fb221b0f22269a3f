"""Join a Ray cluster, or start a local one that contacts no other machine."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, worker

from kernelmut.errors import IncompleteError, InputError

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 5.0


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Keep Ray processes that start on `LOOPBACK` within this block from contacting any other address.

    Ray has no public option for this, so two of its private names are patched. If a later Ray lacks them, the
    patch raises and nothing starts.
    """
    # With clusters enabled, Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Ray's API server queries cloud metadata addresses even with the dashboard and usage statistics off.
        mock.patch.object(node.Node, "start_api_server", return_value=None),
    ):
        yield


def node_options(cores: int, gpus: int | None) -> dict[str, Any]:
    """Ray's options for a node under `loopback_only`. With `gpus` None, Ray counts them itself."""
    # Declare no TPUs, since Ray queries Google's metadata server about any TPU that it detects.
    return {"num_cpus": cores, "num_gpus": gpus, "resources": {"TPU": 0}, "include_dashboard": False}


@contextlib.contextmanager
def connected(address: str, device: str) -> Iterator[None]:
    """Connect to Ray for the duration of a block.

    `address` is `local`, HOST:PORT or `auto`. Only `auto` may reuse a connection that is already open.
    """
    if ray.is_initialized():
        if address != "auto":
            raise InputError("this process is already connected to Ray; the address 'auto' uses that cluster")
        yield
        return
    options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    if address == "local":
        options |= node_options(len(os.sched_getaffinity(0)), 0 if device == "cpu" else None)
        options["_node_ip_address"] = LOOPBACK
    on_this_machine = address == "local" or (
        address != "auto" and _answering_host(address) in (LOOPBACK, "localhost", "::1")
    )
    with (
        loopback_only() if on_this_machine else contextlib.nullcontext(),
        # Despite `log_to_driver`, Ray reports a dead node on standard output, which must hold only our
        # result.
        mock.patch.object(worker, "_worker_logs_enabled", False),
    ):
        try:
            try:
                ray.init(address, **options)
            except (OSError, RuntimeError, ValueError) as error:
                cause = str(error).strip().partition("\n")[0]
                raise IncompleteError(f"cannot use Ray at {address}: {cause}") from error
            yield
        finally:
            ray.shutdown()


def _answering_host(address: str) -> str:
    """Check that HOST:PORT accepts a connection, and return the host.

    Ray itself would retry a dead address for many minutes.
    """
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"a Ray address is local, auto or HOST:PORT, not '{address}'")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise IncompleteError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error
    return host
