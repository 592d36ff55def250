"""Controls access to the model. A request needs the API key if there is one, and cross-site requests are refused."""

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
class AccessGuard:
    api_key: str | None
    is_local: bool  # whether the server listens only on loopback

    def check(self, request: Request) -> None:
        if self.api_key:  # sending a key across sites needs a CORS preflight, which this server never approves
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.api_key.encode()):
                message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        elif _is_from_another_site(request):
            raise HTTPException(403, "Pages of other sites may not use this server. For a desktop app, use --api-key.")
        # DNS rebinding: a site can point its own name at 127.0.0.1, and its requests then look same-origin.
        elif self.is_local and not is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "With no key, this server answers only as localhost. For a proxy, use --api-key.")


def _is_from_another_site(request: Request) -> bool:
    """Returns whether another site's page sent the request. It could not read the response, but could waste compute."""
    if site := request.headers.get("sec-fetch-site"):  # unlike Host, this stays correct behind a proxy
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
