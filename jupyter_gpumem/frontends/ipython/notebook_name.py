"""Find the notebook's present name. A kernel is told only the name that it had at the start."""

import json
import os
from pathlib import Path
from typing import Any

import psutil

_SECONDS_TO_ANSWER = 2


def present_name(connection_file: str, name_at_start: str) -> str:
    """Ask the server that started this kernel, and fall back on the old name."""
    try:
        server = _own_server(Path(connection_file).parent)
        if not server:
            return name_at_start
        names = []
        for session in _sessions(server):
            if session["type"] == "notebook" and session["kernel"]["id"] in connection_file:
                names.append(_full_name(server, session))
    except (OSError, ValueError, LookupError, TypeError, psutil.Error):
        return name_at_start
    if not names or name_at_start in names:
        return name_at_start
    return names[0]


def _own_server(runtime_folder: Path) -> Any:
    """Return what the server has written about itself beside the connection files, or None."""
    for parent in psutil.Process().parents():
        file = runtime_folder / f"jpserver-{parent.pid}.json"
        if file.exists():
            return json.loads(file.read_bytes())
    return None


def _full_name(server: dict[str, Any], session: dict[str, Any]) -> str:
    """Return the notebook's name in the form that the server gives to a kernel that it starts."""
    folder, file = os.path.split(session["path"])
    return str(Path(server["root_dir"], folder, session["name"] or file))


def _sessions(server: dict[str, Any]) -> Any:
    import urllib.request  # It is slow to import, and seldom needed.

    request = urllib.request.Request(f"{server['url']}api/sessions?no_track_activity=1")
    request.add_unredirected_header("Authorization", f"token {server['token']}")
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=_SECONDS_TO_ANSWER) as reply:
        return json.load(reply)
