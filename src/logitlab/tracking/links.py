"""Build the URLs of pages in the MLflow UI."""

import json
from collections.abc import Mapping, Sequence
from urllib.parse import quote

UI_HOST = "127.0.0.1"
DEFAULT_UI_PORT = 5000
REPORT_FILE = "report.html"


def _build_page_url(store_uri: str, route: str, port: int = DEFAULT_UI_PORT) -> str:
    """Return the URL of `route` on a tracking server, or on `logitlab ui` for any other store."""
    is_server = store_uri.startswith("http")
    base_url = store_uri.rstrip("/") if is_server else f"http://{UI_HOST}:{port}"
    separator = "&" if "?" in route else "?"
    # Without workflowType, the UI opens in its GenAI view.
    return f"{base_url}/#/{route}{separator}workflowType=machine_learning"


def build_runs_url(store_uri: str, experiment_id: str, port: int = DEFAULT_UI_PORT) -> str:
    return _build_page_url(store_uri, f"experiments/{experiment_id}/runs", port)


def build_run_url(store_uri: str, experiment_id: str, run_id: str, subpath: str = "") -> str:
    return _build_page_url(store_uri, f"experiments/{experiment_id}/runs/{run_id}{subpath}")


def build_version_url(store_uri: str, name: str, version_number: int) -> str:
    return _build_page_url(store_uri, f"models/{quote(name, safe='')}/versions/{version_number}")


def build_compare_url(store_uri: str, experiment_id: str, run_ids: Sequence[str]) -> str:
    query = f"runs={_encode_ids(run_ids)}&experiments={_encode_ids([experiment_id])}"
    return _build_page_url(store_uri, f"compare-runs?{query}")


def _encode_ids(ids: Sequence[str]) -> str:
    """Return `ids` as a percent-encoded JSON array."""
    return quote(json.dumps(ids, separators=(",", ":")), safe=",")


def format_markdown_links(urls_by_title: Mapping[str, str]) -> str:
    """Return a line of relative Markdown links, which work wherever the UI is served."""
    return " · ".join(
        f"[{title}](./#{url.partition('#')[2]})" for title, url in urls_by_title.items()
    )
