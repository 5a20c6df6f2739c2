"""The page, and the app that gives it cards, hints and functions for a model's tools.

An app is two data files: NAME.json lists the names of its tools and its hints, and NAME.html goes into the page.
A model only picks among the apps by the names of its tools. No file or text of a model's ever becomes script.
"""

import json
from pathlib import Path

from aiohttp import web

from support.formats.config import ROOT
from support.formats.conversation import parse_tool

APPS = ROOT / "examples/apps"
HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' blob: data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # the next model at this address may have another app
}


def find_app(tools: list[dict]) -> tuple[list[str], str]:
    """The hints and the HTML of the app that has just these tools. Both are empty if no app has."""
    names = {parse_tool(tool)["function"]["name"] for tool in tools}
    for path in sorted(APPS.glob("*.json")):
        app = json.loads(path.read_bytes())
        if set(app["tools"]) == names:
            return app["examples"], path.with_suffix(".html").read_text("utf-8")
    return [], ""


def page_for(tools: list[dict]) -> web.Response:
    _, app = find_app(tools)
    page = Path(__file__).with_name("index.html").read_text("utf-8")
    return web.Response(text=page.replace("<!-- app -->", app), content_type="text/html", headers=HEADERS)
