"""Who may use the model: whoever has the key, if there is one, and never another site's page in a browser."""

import ipaddress
import secrets
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


@dataclass(frozen=True)
class Guard:
    api_key: str | None
    is_local: bool  # whether the server listens on loopback alone

    def check(self, request: Request) -> None:
        if self.api_key:  # a browser would ask before it sent one for another site's page, and we never agree
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.api_key.encode()):
                message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        elif _is_from_another_site(request):
            raise HTTPException(403, "Pages of other sites may not use this server. For a desktop app, use --api-key.")
        # A site can point its own name at 127.0.0.1, and its page would then pass for ours.
        elif self.is_local and not is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "With no key, this server answers only as localhost. For a proxy, use --api-key.")


def _is_from_another_site(request: Request) -> bool:
    """With no CORS headers such a page could not read an answer, but it could still set the model to work."""
    if site := request.headers.get("sec-fetch-site"):  # which is right behind a proxy too
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
