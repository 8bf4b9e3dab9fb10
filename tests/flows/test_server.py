"""The private Prefect server, among a user's proxies and Prefect settings."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest
from prefect import get_client
from prefect.settings import get_current_settings, temporary_settings

from probestack.flows.server import prefect_server

pytestmark = pytest.mark.servers

SCRIPT = """
import asyncio, json, os, sys, urllib.request
from probestack.flows.server import prefect_server
from probestack.flows.tasks import as_task, run_flow

async def send_an_event():
    from prefect.events import Event
    from prefect.events.clients import get_events_client

    async with get_events_client(reconnection_attempts=0) as events:
        await events.emit(Event(event="test", resource={"prefect.resource.id": "test"}))

def body():
    from prefect import get_client

    urllib.request.urlopen(sys.argv[1]).close()
    return as_task("read", "headers", lambda: dict(get_client()._client.headers), 0)()

before = dict(os.environ)
with prefect_server():
    headers = run_flow("test", "test", body)
    asyncio.run(send_an_event())
print(json.dumps({"headers": headers, "unchanged": dict(os.environ) == before}))
"""


@pytest.fixture
def proxy():
    """A proxy on loopback that answers every request itself, and records its target."""
    targets = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            targets.append(self.path)
            self.send_response(200 if self.path.endswith("/hub") else 502)
            self.end_headers()

        do_POST = do_CONNECT = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.address, server.targets = f"127.0.0.1:{server.server_port}", targets
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_script(folder, proxy, **environment):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("PREFECT_", "DO_NOT_TRACK"))
        and not name.upper().endswith("_PROXY")
    }
    return subprocess.run(
        [sys.executable, "-c", SCRIPT, f"http://{proxy.address}/hub"],
        env=inherited | {"PREFECT_HOME": str(folder / "home")} | environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"HTTP_PROXY": "http://{}", "HTTPS_PROXY": "http://{}", "NO_PROXY": "other.invalid"},
        {"http_proxy": "http://{}", "all_proxy": "socks5://{}", "socks_proxy": "socks5://{}"},
    ],
)
def test_a_proxy_serves_everything_but_the_private_server(proxy, tmp_path, variables):
    environment = {name: value.format(proxy.address) for name, value in variables.items()}
    result = run_script(tmp_path, proxy, **environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["unchanged"]
    # Only a request to a proxy names a whole URL.
    assert proxy.targets == [f"http://{proxy.address}/hub"]


def test_the_users_settings_and_a_spoilt_cache_do_not_reach_the_private_server(proxy, tmp_path):
    database = tmp_path / "mine.db"
    (tmp_path / "prefect.toml").write_text(
        f'server.database.connection_url = "sqlite+aiosqlite:///{database}"\n'
        'api.key = "secret-key"\n'
        'client.custom_headers = { X-Token = "secret-header" }\n'
        'results.default_storage_block = "local-file-system/absent"\n'
    )
    (tmp_path / "pyproject.toml").write_text(
        '[tool.prefect]\nserver.api.base_path = "/other"\napi.ssl_cert_file = "absent.pem"\n'
    )
    (tmp_path / ".env").write_text("PREFECT_SERVER_API_AUTH_STRING=me:secret-password\n")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/profiles.toml").write_text(
        'active = "mine"\n[profiles.mine]\nPREFECT_API_AUTH_STRING = "me:secret-profile"\n'
        "PREFECT_CLIENT_CSRF_SUPPORT_ENABLED = false\nPREFECT_API_REQUEST_TIMEOUT = 1e-6\n"
    )
    # This is what release 1 left in the cache after a run with such settings.
    cached = tmp_path / f"cache/probestack/prefect-{version('prefect')}.db"
    cached.parent.mkdir(parents=True)
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.execute("VACUUM INTO ?", [str(cached)])

    environment = {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "prefect_server_csrf_protection_enabled": "true",
    }
    result = run_script(tmp_path, proxy, **environment)
    assert result.returncode == 0, result.stderr
    assert not {"authorization", "x-token"} & set(json.loads(result.stdout)["headers"])
    assert not database.exists()
    with closing(sqlite3.connect(cached)) as repaired:
        assert repaired.execute("SELECT count(*) FROM flow_run").fetchall() == [(0,)]


@pytest.mark.parametrize("text", ["api = [", 'api.request_timeout = "soon"'])
def test_settings_that_prefect_cannot_read_are_named(proxy, tmp_path, text):
    (tmp_path / "prefect.toml").write_text(text)
    last_line = run_script(tmp_path, proxy).stderr.splitlines()[-1]
    assert "ConfigError: Prefect cannot read its settings" in last_line


def test_the_users_own_server_is_used_with_their_key(prefect_url):
    with temporary_settings({"api.key": "mine"}), prefect_server():
        assert get_current_settings().api.url == prefect_url
        assert get_client()._client.headers["Authorization"] == "Bearer mine"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("prefect.toml", 'api.url = "{}"'),
        ("pyproject.toml", '[tool.prefect]\napi.url = "{}"'),
        (".env", "prefect_api_url={}"),
        (".prefect/profiles.toml", 'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{}"'),
        ("pyproject.toml", '[project]\ndependencies = ["prefect"]'),
    ],
)
def test_prefect_is_imported_only_where_its_settings_may_name_a_server(tmp_path, path, text):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text(text.format("http://127.0.0.1:1/api"))
    script = (
        "import sys; from probestack.flows.server import has_own_server;"
        "print(has_own_server(), 'prefect' in sys.modules)"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    assert found.decode().split() == [str("{}" in text)] * 2
