"""Assemble the application."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles

from denoised.app import problems
from denoised.app.guard import Guard
from denoised.app.routes import downloads, jobs, status, submitting
from denoised.app.service import Service
from denoised.settings import Settings

PLAYGROUND = Path(__file__).with_name("playground")
_PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"


def create_app(settings: Settings, only_models: Sequence[str] = ()) -> FastAPI:
    service = Service(settings, only_models)
    app = FastAPI(
        title="denoised",
        summary="Pictures from trained diffusion models",
        version=version("denoised"),
        root_path=settings.root_path,
        lifespan=lambda _: service.running(),
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for module in (jobs, submitting, downloads, status):
        app.include_router(module.router)
    problems.install(app)

    @app.get("/", include_in_schema=False)
    async def playground() -> FileResponse:
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Referrer-Policy": "no-referrer"}
        return FileResponse(PLAYGROUND / "index.html", headers=headers)

    files = StaticFiles(directory=PLAYGROUND)

    @app.get("/playground/{name}", include_in_schema=False)
    async def playground_file(name: str, request: Request) -> Response:
        return await files.get_response(name, request.scope)

    app.add_middleware(Guard, settings=settings)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Location", "Retry-After", "Content-Disposition", "ETag"],
        )
    _complete_openapi(app)
    return app


def _complete_openapi(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        # The schema keeps its published name, which generated clients use.
        document = json.loads(json.dumps(generate()).replace("ResolvedRequest", "Order"))
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]
