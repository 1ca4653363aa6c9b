"""Keeping the sockets of a simulated run on the loopback interface, unless the program names another."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

ADDRESS = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

_STORE_PARAMETERS = (
    "host_name port world_size is_master timeout wait_for_workers multi_tenant master_listen_fd use_libuv".split()
)


def interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")


def gloo_options(timeout: timedelta) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    options = gloo._Options()
    named = os.environ.get(INTERFACE_VARIABLE)
    options._devices = [gloo.create_default_device() if named else gloo.create_device(hostname=ADDRESS)]
    options._timeout, options._threads = timeout, 1
    return options


def listening_on_loopback(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap `TCPStore.__init__`, whose server listens on every interface whatever address it is given."""

    def __init__(store: c10d.TCPStore, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_STORE_PARAMETERS, args, strict=False)) | kwargs
        serves_locally = given.get("is_master") and given.get("host_name") in (ADDRESS, "localhost")
        if serves_locally and "master_listen_fd" not in given:
            # A port that is taken is left to torch, which shares its own server or reports the error.
            with contextlib.suppress(OSError, OverflowError):
                listener = socket.create_server((ADDRESS, given.get("port", -1)))
                port = listener.getsockname()[1]
                args, kwargs = (), given | {"port": port, "master_listen_fd": listener.detach()}
        initialize(store, *args, **kwargs)

    return __init__
