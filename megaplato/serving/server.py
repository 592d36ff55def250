"""Listens for requests, and shuts down gracefully.

The model runs in the thread that calls `Server.run`, and HTTP in another. So the model stays in the thread that loaded
it, and torch needs only one pool of workers. With two pools, each sleeps between operators, which slows decoding.
"""

import logging
import signal
import socket
from threading import Thread

import uvicorn

from megaplato.errors import UserError
from megaplato.inference.responder import Responder
from megaplato.serving.app import ChatService
from megaplato.serving.guard import AccessGuard, is_loopback
from megaplato.serving.scheduler import Scheduler

log = logging.getLogger(__name__)

_BACKLOG = 2048
_IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they never reuse one as it is closed


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or a small write could wait 40 ms
    return listener


class Server:
    def __init__(self, responder: Responder, name: str, listener: socket.socket, api_key: str | None) -> None:
        self._listener = listener
        self._scheduler = Scheduler()
        host, port, *_ = listener.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        guard = AccessGuard(api_key, is_loopback(host))
        if not (api_key or guard.is_local):
            log.warning("There is no --api-key, so anyone who can reach %s can use the model.", self.url)
        app = ChatService(responder, name, guard, self._scheduler).app()
        config = uvicorn.Config(
            app, ws="none", lifespan="off", log_level="error", backlog=_BACKLOG, timeout_keep_alive=_IDLE_SECONDS
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Serves until `stop` is called and every request that had arrived by then has been answered."""
        http = Thread(target=self._serve_http, daemon=True)
        http.start()
        self._scheduler.run()
        http.join()

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._scheduler.stop()

    def stop(self) -> None:
        self._http.should_exit = True

    def stop_at_signals(self) -> None:
        """Makes SIGTERM and Ctrl-C stop the server gracefully. A second signal ends the process at once."""

        def handle(*_: object) -> None:
            for number in signal.SIGTERM, signal.SIGINT:
                signal.signal(number, signal.SIG_DFL)
            log.info(
                "Finishing the requests that have arrived. To stop at once, press Ctrl-C or send the signal again."
            )
            self.stop()

        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, handle)
