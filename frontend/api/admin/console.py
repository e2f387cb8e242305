"""Serves the static files of the web console, which are in frontend/console.

The content security policy lets the page reach nothing but this server, and forbids its scripts to
turn a string into HTML.
"""

from functools import partial
from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

from headrace.frontend.api.endpoint import Endpoint, HttpRequest

_FOLDER = Path(__file__).parents[2] / "console"
_SCRIPTS = [*sorted(path.name for path in _FOLDER.glob("*.js")), "vendor/markdown-it.esm.min.mjs"]
# Each URL path's file and media type. These paths need no API key, so the page can ask for one.
FILES = {
    "/": ("index.html", "text/html"),
    "/console/style.css": ("style.css", "text/css"),
    "/console/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/console/{name}": (name, "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def console_routes() -> list[Route]:
    return [
        Route(path, Endpoint({"GET": partial(_serve_file, *file)})) for path, file in FILES.items()
    ]


async def _serve_file(name: str, media_type: str, _: HttpRequest) -> Response:
    return Response((_FOLDER / name).read_bytes(), headers=_HEADERS, media_type=media_type)
