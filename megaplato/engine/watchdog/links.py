"""Opens the connections between each rank and the coordinators. They are TCP, as the ranks' own are."""

import logging
import os
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self

from megaplato.parallel.ranks import Ranks

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 60


class WatchdogLinks(NamedTuple):
    listener: socket.socket | None  # the listening socket, if this rank is a coordinator
    connections: list[socket.socket]  # one to each coordinator, on which the password has been sent
    password: bytes  # the line that a coordinator requires first on every connection

    @classmethod
    def connect(cls, ranks: Ranks, coordinators: Sequence[int]) -> Self:
        """Connects this rank to the coordinators, of which rank 0 is the first. All ranks must call it together.

        If any rank cannot connect, no rank gets connections.
        """
        password = ranks.first(lambda: secrets.token_hex().encode() + b"\n")
        try:
            return cls(*_connected(ranks, coordinators, password), password)
        except OSError as error:
            log.warning("The ranks cannot watch each other, so one that is lost will not be named: %s", error)
            return cls(None, [], password)


def _connected(
    ranks: Ranks, coordinators: Sequence[int], password: bytes
) -> tuple[socket.socket | None, list[socket.socket]]:
    master = os.environ["MASTER_ADDR"]
    family, own = ranks.own(lambda: _own_address(master))
    addresses = ranks.each(lambda: own)
    is_one_host = len(set(addresses)) == 1
    if not is_one_host:  # on its own host, that name may lead to loopback
        addresses[0] = master

    def listen() -> socket.socket | None:
        place = own if is_one_host else "", 0
        return socket.create_server(place, family=family, backlog=ranks.size) if ranks.rank in coordinators else None

    listener = ranks.own(listen)
    ports = ranks.each(lambda: listener.getsockname()[1] if listener else 0)

    def connect(coordinator: int) -> socket.socket:
        connection = socket.create_connection((addresses[coordinator], ports[coordinator]), _SECONDS_TO_CONNECT)
        connection.sendall(password)
        return connection

    return listener, ranks.own(lambda: [*map(connect, coordinators)])


def _own_address(peer: str) -> tuple[socket.AddressFamily, str]:
    """Returns the address from which this host reaches another. Connecting a datagram socket sends nothing."""
    family, *_, place = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))  # IPv4, if it has that
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)
        return family, probe.getsockname()[0]
