"""What a request must pass before it is parsed: the token, the queue's length and the body's size."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

RETRY_SOON = {"Retry-After": "1"}


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_queue: int  # Candidates that have been taken and not yet answered.


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": message[:2000].encode(errors="backslashreplace").decode()}, status, headers)


class Admission:
    """ASGI middleware. A candidate keeps its place in the queue even if its client hangs up."""

    def __init__(self, app: ASGIApp, token: str, limits: Limits) -> None:
        self._app, self._token, self._limits = app, token.encode(), limits
        self._queued = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := self._refusal(scope):
            return await response(scope, receive, send)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl -d calls it a form.
        self._queued += 1
        try:
            await self._app(scope, self._limited(receive), send)
        finally:
            self._queued -= 1

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            token.strip().encode("latin-1"), self._token
        ):
            message = "Send the header Authorization: Bearer TOKEN, with the token that the server printed."
            return refusal(401, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._limits.max_body_bytes:
            return refusal(413, self._too_large)
        if scope["method"] == "POST" and self._queued >= self._limits.max_queue:
            message = f"The queue is at its limit of {self._limits.max_queue} candidates. Send it again soon."
            return refusal(429, message, RETRY_SOON)
        return None

    @property
    def _too_large(self) -> str:
        return f"The body is larger than the limit of {self._limits.max_body_bytes:,} bytes."

    def _limited(self, receive: Receive) -> Receive:
        """For a body that comes in chunks, with no length given."""
        received = 0

        async def limited() -> Message:
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            if received > self._limits.max_body_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return limited
