"""The API docs: one page that needs nothing from outside, and the OpenAPI description."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

import orjson
import yaml

from onnxjit import __version__
from onnxjit.serve.transport.messages import TEXT, Reply


def pages(prefix: str) -> dict[str, Reply]:
    """The replies, by path."""
    if not prefix:
        return {}
    static = resources.files(__package__) / "static"
    page, style, script, description = (
        (static / name).read_text("utf-8").replace("{{version}}", __version__)
        for name in ("index.html", "style.css", "script.js", "openapi.yaml")
    )
    page = page.replace("{{style}}", style).replace("{{script}}", script)
    policy = (
        f"Content-Security-Policy: default-src 'none'; script-src {_digest(script)}; "
        f"style-src {_digest(style)}; connect-src 'self'; img-src data:; frame-ancestors 'none'\r\n"
    )
    folder = prefix if prefix.endswith("/") else f"{prefix}/"
    return {
        prefix: Reply(b"Not Found", TEXT, 302, f"Location: {folder}\r\n".encode()),
        folder: Reply(page.encode(), "text/html", headers=policy.encode()),
        f"{folder}openapi.yaml": Reply(description.encode(), "text/yaml"),
        f"{folder}openapi.json": Reply(orjson.dumps(yaml.safe_load(description))),
    }


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
