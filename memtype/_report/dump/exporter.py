"""The metrics server that MEMTYPE_PROMETHEUS starts."""

import os
from collections.abc import Iterator
from typing import Any

from memtype._errors import UnavailableError
from memtype._report.dump import collect, launcher


class Collector:
    """For `prometheus_client.REGISTRY.register`. The counters are read at each scrape.

    Metrics have names such as `memtype_cache_hits_total{cache="default",rank="3"}`.
    """

    __module__ = "memtype.stats"

    def __init__(self) -> None:
        try:
            from memtype._report.render.prometheus import families
        except ImportError as error:
            raise UnavailableError(
                f"prometheus_client cannot be imported ({error}). "
                "Run: pip install 'memtype[prometheus]'"
            ) from None
        self._families = families

    def collect(self) -> Iterator[Any]:
        return self._families(collect.snapshot())


def serve(address: tuple[str, int]) -> None:
    host, port = address[0], address[1] + launcher.local_rank()
    if not launcher.take("_MEMTYPE_PROMETHEUS_TAKEN", f"{host}:{port}"):
        return
    collector = Collector()
    import prometheus_client

    # Do not use prometheus_client's global registry: the program may add its own Collector there,
    # and the two would have the same metric names.
    metrics = prometheus_client.CollectorRegistry()
    metrics.register(collector)
    try:
        server, _ = prometheus_client.start_http_server(port, host, metrics)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Close the socket in forked children. Otherwise a child that outlives this process would keep
    # the port open, and the next run could not bind it.
    os.register_at_fork(after_in_child=server.socket.close)
