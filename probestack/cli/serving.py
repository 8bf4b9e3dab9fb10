"""Define the command that serves a detector."""

import gc
from contextlib import suppress
from multiprocessing.pool import ThreadPool

from probestack.cli.flags import LoadingConfig, LoadingFlags, ServeFlags
from probestack.config.serve import ServeConfig
from probestack.errors import ConfigError
from probestack.progress import note


def serve(
    detector: str,
    /,
    *,
    loading: LoadingFlags = LoadingConfig(),
    settings: ServeFlags = ServeConfig(),
) -> None:
    """Serve a detector as an OpenAI-compatible API, whose answers come with their ratings.

    Example:

    ```sh
    probestack serve detectors/trivia --port 8000
    ```

    Args:
        detector: The folder or s3:// URL that `export` wrote.
    """
    from probestack.serve.listening import http_server, listen, url_of, with_api_key

    if settings.generator_model and not settings.generator:
        raise ConfigError("--generator-model names a model of another server; add --generator.")
    config = with_api_key(settings)
    # Once it has shut down, uvicorn raises again the signal that ended it. That is no failure.
    with suppress(KeyboardInterrupt), listen(config) as listener:
        from probestack.detector.inference import Detector, describe_detector
        from probestack.serve.routes import build_api

        loaded = Detector.load(detector, **loading.model_dump())
        note(describe_detector(loaded))
        # OpenMP keeps a pool for each thread that has computed. With two, it takes the cores to be
        # crowded and sleeps between operations. So the model is loaded on a thread that ends.
        with ThreadPool(1) as pool:
            server = http_server(pool.apply(build_api, (loaded, config)))
        # A full collection would stop all requests while it visits the libraries' objects.
        gc.freeze()
        note(f"Serving at {url_of(listener)}/v1; stop with Ctrl-C.")
        server.run([listener])


COMMANDS = (serve,)
