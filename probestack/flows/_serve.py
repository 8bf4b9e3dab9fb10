"""Run a private Prefect server on an inherited socket.

The server exits when its stdin closes, so it cannot outlive the run that started it, even one that
is killed outright.
"""

import asyncio
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from probestack.garbage_collection import freeze_imports


def serve(descriptor: int) -> None:
    cached = user_cache_path("probestack").absolute() / f"prefect-{version('prefect')}.db"
    home = tempfile.mkdtemp(prefix="probestack-")
    threading.Thread(target=_end_with_stdin, args=[home], daemon=True).start()
    _isolate(home)
    freeze_imports()
    import uvicorn
    from prefect.server.api.server import create_app

    _create_database(Path(home, "prefect.db"), cached)
    # The background services work for schedules, automations and the UI, none of which is here.
    app = create_app(ephemeral=True, webserver_only=True, final=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=descriptor)])


def _isolate(home: str) -> None:
    """Hide the user's Prefect settings from this server, above all the address of their database.

    Prefect reads them from variables in any letter case, from the profiles in its home, and from
    prefect.toml, pyproject.toml and .env in the working directory.
    """
    os.chdir(home)
    for name in list(os.environ):
        if name.upper().startswith("PREFECT_") or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_DATABASE_MIGRATE_ON_START="false",
        PREFECT_SERVER_UI_ENABLED="false",
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
    )


def _create_database(path: Path, cached: Path) -> None:
    """Create an empty database. It is cached, since the migrations take most of the start-up."""
    from prefect.server.database import provide_database_interface

    with suppress(OSError, sqlite3.Error):
        shutil.copyfile(cached, path)
        if _is_usable(path):
            return
    path.unlink(missing_ok=True)
    asyncio.run(provide_database_interface().create_db())
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(path)) as database:
        cached.parent.mkdir(parents=True, exist_ok=True)
        draft = cached.with_suffix(f".{path.parent.name}")
        database.execute("VACUUM INTO ?", [str(draft)])
        draft.replace(cached)


def _is_usable(path: Path) -> bool:
    """Return whether a database is intact and migrated.

    Release 1 cached one without any tables whenever the user's settings named their own database.
    """
    with closing(sqlite3.connect(path)) as database:
        migrated = database.execute("SELECT version_num FROM alembic_version").fetchall()
        return bool(migrated) and database.execute("PRAGMA quick_check").fetchall() == [("ok",)]


def _end_with_stdin(home: str) -> None:
    sys.stdin.read()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
