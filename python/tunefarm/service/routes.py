"""The service's routes, and what a request must pass: the token, the body's size and the queue's length."""

import asyncio
import dataclasses
import hmac
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tunefarm._version import __version__
from tunefarm.kernels.space import Space
from tunefarm.service.answers import BestAnswer, TrialAnswer, best_answer, trial_answer
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError, unknown_name
from tunefarm.support.text import printable

UPLOAD_SECONDS = 30.0
_LISTED_VALUES = 256
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_EXAMPLE = 'Send JSON such as {"source": "...", "name": "..."} or {"config": {...}}.'


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_queue: int  # Candidates that have been taken and not yet answered.


class CandidateRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A source, knob values, or a source with values for its knobs."""

    source: (
        Annotated[str, msgspec.Meta(description="C, C++, CUDA, Python or TVMScript, as suits the workload.")]
        | None
    ) = None
    config: Annotated[dict[str, Any], msgspec.Meta(description="Knob values by name.")] | None = None
    name: Annotated[str, msgspec.Meta(description="What messages, tables and the log call it.")] | None = None


class Refusal(msgspec.Struct):
    """The cause, and what to do about it."""

    error: str


class Best(msgspec.Struct):
    """`best` is null until there is a winner. Its keys are repeated beside it."""

    best: BestAnswer | None


class Service:
    def __init__(self, sessions: Mapping[str, Session], token: str, limits: Limits) -> None:
        self._sessions, self._token, self._limits = sessions, token.encode(), limits
        self._queued = 0

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._admit], client_max_size=self._limits.max_body_bytes + 1)
        app.router.add_get("/v1/workloads", self.workloads)
        app.router.add_post("/v1/workloads/{name:.+}/candidates", self.measure)
        app.router.add_get("/v1/workloads/{name:.+}/best", self.best)
        app.router.add_get("/openapi.json", self.describe)
        return app

    async def workloads(self, _: web.Request) -> web.Response:
        """What is served, and within which limits."""
        return _answer({"workloads": list(map(_described, self._sessions.values())), "limits": self._limits})

    async def measure(self, request: web.Request) -> web.Response:
        """Measures a candidate, or answers from the log. Its own failure is a trial too, with status 200."""
        session, limits = self._session_of(request), self._limits
        if (request.content_length or 0) > limits.max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(limits.max_body_bytes, request.content_length or 0)
        try:  # An upload takes no place in the queue, so one that stalls keeps nobody out.
            body = await asyncio.wait_for(request.read(), UPLOAD_SECONDS)
        except TimeoutError:
            (
                refusal := _refusal(
                    408, f"The body did not arrive within {UPLOAD_SECONDS:g} s. Send it again."
                )
            ).force_close()
            return refusal
        if self._queued >= limits.max_queue:
            return _refusal(
                429, f"The queue is at its limit of {limits.max_queue} candidates. Send it again soon."
            )
        candidate = _candidate_in(body)
        self._queued += 1
        try:  # aiohttp lets a handler go on when its client hangs up, so the candidate keeps its place.
            future = await asyncio.to_thread(
                session.submit, candidate.config, source=candidate.source, name=candidate.name
            )
            trial = await asyncio.shield(asyncio.wrap_future(future))  # Other clients may wait for it too.
        finally:
            self._queued -= 1
        if trial.result.farm_fault:
            raise TunefarmError(trial.result.error_msg)
        return _answer(trial_answer(trial, candidate.name))

    async def best(self, request: web.Request) -> web.Response:
        """The winner, once the candidates under way are measured and the finalists have met."""
        found = await asyncio.to_thread(best_answer, self._session_of(request))
        return _answer({**(dataclasses.asdict(found) if found else {}), "best": found})

    async def describe(self, _: web.Request) -> web.Response:
        types = [CandidateRequest, TrialAnswer, Best, Refusal]
        schemas, components = msgspec.json.schema_components(
            types, ref_template="#/components/schemas/{name}"
        )
        candidate, trial, best, refusal = (
            {"content": {"application/json": {"schema": each}}} for each in schemas
        )

        def operation(handler: Handler, answer: dict[str, Any], refusals: dict[int, str]) -> dict[str, Any]:
            meanings = {401: "The token is missing or wrong.", **refusals}
            responses = {str(status): {"description": text, **refusal} for status, text in meanings.items()}
            responses["200"] = {"description": "Done.", **answer}
            return {"operationId": handler.__name__, "description": handler.__doc__, "responses": responses}

        unknown = {404: "There is no such workload."}
        refused = {
            408: f"The body did not arrive within {UPLOAD_SECONDS:g} s.",
            413: f"The body has more than {self._limits.max_body_bytes:,} bytes.",
            422: "The body is not a candidate.",
            429: f"{self._limits.max_queue} candidates are under way already.",
            503: "The farm or the machine failed. The candidate is not to blame; send it again.",
        }
        named = {
            "parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        }
        posting = {
            **operation(self.measure, trial, unknown | refused),
            "requestBody": {"required": True, **candidate},
        }
        about = "Builds, checks and races kernels. It runs the code that it is sent."
        return _answer(
            {
                "openapi": "3.1.0",
                "info": {"title": "tunefarm", "version": __version__, "description": about},
                "paths": {
                    "/v1/workloads": {"get": operation(self.workloads, {}, {})},
                    "/v1/workloads/{name}/candidates": {"post": posting | named},
                    "/v1/workloads/{name}/best": {"get": operation(self.best, best, unknown) | named},
                },
                "components": {
                    "schemas": components,
                    "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
                },
                "security": [{"token": []}],
            }
        )

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            token.strip().encode(errors="replace"), self._token
        ):
            return _refusal(
                401, "Send the header Authorization: Bearer TOKEN, with the token that the server printed."
            )
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(
                413, f"The body is larger than the limit of {self._limits.max_body_bytes:,} bytes."
            )
        except web.HTTPException as error:
            return _refusal(error.status, error.text or error.reason)
        except (ConnectionError, web.RequestPayloadError) as error:
            return _refusal(400, f"The body cannot be read: {error}")
        except TunefarmError as error:
            return _refusal(422 if isinstance(error, InputError) else 503, str(error))

    def _session_of(self, request: web.Request) -> Session:
        if (name := request.match_info["name"]) not in self._sessions:
            raise web.HTTPNotFound(text=printable(str(unknown_name("workload", name[:200], self._sessions))))
        return self._sessions[name]


def _candidate_in(body: bytes) -> CandidateRequest:
    try:
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()
        candidate = msgspec.convert(fields, CandidateRequest)
    except RecursionError:
        raise web.HTTPBadRequest(text=f"The body is nested too deeply. {_EXAMPLE}") from None
    except UnicodeError:
        raise InputError("The body has text that is not valid Unicode, such as half of an emoji.") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{error}. {_EXAMPLE}") from None
    if candidate.source is None and candidate.config is None:
        raise InputError('Give "source", with the code as text, or "config", with knob values.')
    return candidate


def _answer(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value),
        status=status,
        headers=_HEADERS.get(status),
        content_type="application/json",
    )


def _refusal(status: int, message: str) -> web.Response:
    return _answer(Refusal(message[:2000].encode(errors="backslashreplace").decode()), status)


def _described(session: Session) -> dict[str, Any]:
    info, task = session.info, session.task
    knobs = task.space.knobs if task and isinstance(task.space, Space) else {}
    return {
        "name": info.name,
        "kind": info.kind,
        "sizes": info.sizes,
        "arguments": [{"dtype": dtype, "shape": shape} for dtype, shape in info.arguments],
        "knobs": {name: list(values[:_LISTED_VALUES]) for name, values in knobs.items()},
        "trials": len(session.trials),
    }
