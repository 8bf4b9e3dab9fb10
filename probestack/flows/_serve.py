"""A private Prefect server, on the socket that it inherits. It ends when its stdin closes.

So it cannot outlive the run that started it, even one that is killed outright.
"""

import gc
import os
import shutil
import socket
import sys
import tempfile
import threading


def serve(descriptor: int) -> None:
    home = tempfile.mkdtemp(prefix="probestack-")
    threading.Thread(target=_end_with_stdin, args=[home], daemon=True).start()
    os.environ.update(
        PREFECT_HOME=home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_UI_ENABLED="false",
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
    )
    # Starting up makes millions of objects that stay, and looking them over takes seconds.
    gc.set_threshold(200_000)
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _end_with_stdin(home: str) -> None:
    sys.stdin.read()
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
