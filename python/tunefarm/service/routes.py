"""The service's routes, from which FastAPI makes its OpenAPI description."""

import asyncio
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from tunefarm._version import __version__
from tunefarm.kernels.space import Space
from tunefarm.service.admission import RETRY_SOON, Admission, Limits, refusal
from tunefarm.service.answers import BestAnswer, TrialAnswer, best_answer, trial_answer
from tunefarm.session.session import Session
from tunefarm.support.errors import InputError, TunefarmError, unknown_name

_LISTED_VALUES = 256


class CandidateRequest(BaseModel):
    """A source, knob values, or a source with values for its knobs."""

    model_config = ConfigDict(extra="forbid", strict=True)
    source: str | None = Field(None, description="C, C++, CUDA, Python or TVMScript, as suits the workload.")
    config: dict[str, Any] | None = Field(None, description="Knob values by name.")
    name: str | None = Field(None, description="What messages, tables and the log call it.")


@dataclass(frozen=True)
class Refusal:
    """The cause, and what to do about it."""

    error: str


@dataclass(frozen=True)
class Best:
    """`best` is null until there is a winner. Its keys are repeated beside it."""

    best: BestAnswer | None


def _refusals(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    every = {401: "The token is missing or wrong.", 404: "There is no such workload.", **meanings}
    return {status: {"model": Refusal, "description": meaning} for status, meaning in every.items()}


def build_service(sessions: Mapping[str, Session], token: str, limits: Limits) -> FastAPI:
    app = FastAPI(
        title="tunefarm",
        version=__version__,
        description="Builds, checks and races kernels. It runs the code that it is sent.",
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
    )
    app.add_middleware(Admission, token=token, limits=limits)
    _explain_errors(app)

    def session_of(name: str) -> Session:
        if name not in sessions:
            raise HTTPException(404, str(unknown_name("workload", name[:200], sessions)))
        return sessions[name]

    @app.get("/v1/workloads", operation_id="workloads")
    async def workloads() -> dict[str, Any]:
        """What is served, and within which limits."""
        return {"workloads": list(map(_described, sessions.values())), "limits": limits}

    @app.post(
        "/v1/workloads/{name:path}/candidates",
        operation_id="measure",
        responses=_refusals(
            {
                413: f"The body has more than {limits.max_body_bytes:,} bytes.",
                422: "The body is not a candidate.",
                429: f"{limits.max_queue} candidates are under way already.",
                503: "The farm or the machine failed. The candidate is not to blame; send it again.",
            }
        ),
    )
    async def measure(name: str, candidate: CandidateRequest) -> TrialAnswer:
        """Measures a candidate, or answers from the log. Its own failure is a trial too, with status 200."""
        session = session_of(name)
        if candidate.source is None and candidate.config is None:
            raise InputError('Give "source", with the code as text, or "config", with knob values.')
        future = await asyncio.to_thread(
            session.submit, candidate.config, source=candidate.source, name=candidate.name
        )
        # Other clients may be waiting for the same candidate, so no request may cancel it.
        trial = await asyncio.shield(asyncio.wrap_future(future))
        if trial.result.farm_fault:
            raise TunefarmError(trial.result.error_msg)
        return trial_answer(trial, candidate.name)

    @app.get(
        "/v1/workloads/{name:path}/best",
        operation_id="best",
        responses={200: {"model": Best}, **_refusals({})},
    )
    def best(name: str) -> JSONResponse:
        """The winner, once the candidates under way are measured and the finalists have met."""
        found = best_answer(session_of(name))
        fields = dataclasses.asdict(found) if found else None
        return JSONResponse({**(fields or {}), "best": fields})

    description = app.openapi()
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    return app


def _explain_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> JSONResponse:
        return refusal(error.status_code, error.detail, dict(error.headers or {}))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
        example = 'Send JSON such as {"source": "...", "name": "..."} or {"config": {...}}.'
        return refusal(422, " ".join([*causes, example]))

    @app.exception_handler(TunefarmError)
    async def failed(_: Request, error: TunefarmError) -> JSONResponse:
        return (
            refusal(422, str(error))
            if isinstance(error, InputError)
            else refusal(503, str(error), RETRY_SOON)
        )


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
