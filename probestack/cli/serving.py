"""Define the command that serves a detector."""

import gc
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Literal

from probestack.cli.flags import ServeFlags, Switch
from probestack.config.extract import EngineName
from probestack.config.serve import ServeConfig
from probestack.errors import ConfigError
from probestack.progress import note


def serve(
    detector: str,
    /,
    *,
    model: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    engine: EngineName = "auto",
    gpus: int = 1,
    trust_remote_code: Switch = False,
    settings: ServeFlags = ServeConfig(),
) -> None:
    """Serve a detector as an OpenAI-compatible API, whose answers come with their ratings.

    Example:

    ```sh
    probestack serve detectors/trivia --port 8000
    ```

    Args:
        detector: The folder or s3:// URL that `export` wrote.
        model: The model's new path, if it is a folder that has moved.
        dtype: The dtype that the model computes in. The default is that of the training store.
        engine: The back end that runs the model. Auto uses packed if it matches stock here.
        gpus: The number of GPUs to spread the model over, if it is too large for one.
        trust_remote_code: Run the Python code that comes with the model. Read that code first.
    """
    from probestack.serve.listening import http_server, listen, url_of, with_api_key

    if settings.generator_model and not settings.generator:
        raise ConfigError("--generator-model names a model of another server; add --generator.")
    config = with_api_key(settings)
    # Once it has shut down, uvicorn raises again the signal that ended it. That is no failure.
    with suppress(KeyboardInterrupt), listen(config) as listener:
        from probestack.detector.inference import Detector, describe_detector
        from probestack.serve.routes import build_api

        loaded = Detector.load(
            detector,
            model=model,
            dtype=dtype,
            engine=engine,
            gpus=gpus,
            trust_remote_code=trust_remote_code,
        )
        note(describe_detector(loaded))
        # OpenMP keeps a pool for each thread that has computed. With two, it takes the cores to be
        # crowded and sleeps between operations. So the model is loaded on a thread that ends.
        with ThreadPool(1) as loading:
            server = http_server(loading.apply(build_api, (loaded, config)))
        # A full collection would stop all requests while it visits the libraries' objects.
        gc.freeze()
        note(f"Serving at {url_of(listener)}/v1; stop with Ctrl-C.")
        server.run([listener])


COMMANDS = (serve,)
