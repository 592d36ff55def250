"""Real servers on loopback, in threads of the test's own process."""

import json
import socket
from contextlib import contextmanager
from threading import Semaphore, Thread

from openai import OpenAI

from bots import responder_of
from megaplato.serving import scheduler
from megaplato.serving.server import Server, listen

HI = [{"role": "user", "content": "Hi!"}]


@contextmanager
def serving(model, api_key=None, name="bot", port=0, **decoding):
    """Yields its address."""
    with listen("127.0.0.1", port) as listener:
        server = Server(responder_of(model, **decoding), name, listener, api_key)
        thread = Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join(30)
        assert not thread.is_alive()


def client_of(url, api_key="none", **options):
    return OpenAI(base_url=f"{url}/v1", api_key=api_key, **{"max_retries": 0, "timeout": 60} | options)


def posted(url, **fields):
    """A connection that has sent a request, and has read nothing."""
    body = json.dumps({"messages": HI} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + body)
    return connection


def response_on(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


class Steps:
    """Holds back each of the scheduler's steps until it is allowed, and notes how many replies it is for."""

    def __init__(self, monkeypatch):
        self.sizes = []
        self._allowed = Semaphore(0)
        next_logits = scheduler.next_logits

        def held(groups):
            self.sizes.append(len(groups))
            assert self._allowed.acquire(timeout=60)
            return next_logits(groups)

        monkeypatch.setattr(scheduler, "next_logits", held)

    def allow(self, count=10_000):
        self._allowed.release(count)
