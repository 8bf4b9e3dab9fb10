"""Define the command that fits a detector to a user's own labelled rows."""

from typing import Literal

from probestack.cli.flags import LabelFlags, ReadFlags, Switch
from probestack.config.data import ReadOptions
from probestack.config.experiment import DatasetConfig
from probestack.config.extract import EngineName
from probestack.config.labels import LabelConfig


def recalibrate(
    detector: str,
    /,
    *,
    data: str,
    out: str,
    limit: int | None = None,
    model: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    engine: EngineName = "auto",
    gpus: int = 1,
    trust_remote_code: Switch = False,
    reading: ReadFlags = ReadOptions(),
    labels: LabelFlags = LabelConfig(),
) -> None:
    """Fit a detector's probabilities and thresholds to about 100 labelled rows of your own.

    Example:

    ```sh
    probestack recalibrate detectors/trivia --data mine.csv --out detectors/mine
    ```

    Args:
        detector: The folder or s3:// URL that `export` wrote. It is left as it is.
        data: A question file. Each row has references, or a response with its verdict. The
            detector answers the questions that come without a response.
        out: The new folder or s3:// URL to save the recalibrated detector to.
        limit: Use only this many rows, from the start.
        model: The model's new path, if it is a folder that has moved.
        dtype: The dtype that the model computes in. The default is that of the training store.
        engine: The back end that runs the model. Auto uses packed if it matches stock here.
        gpus: The number of GPUs to spread the model over, if it is too large for one.
        trust_remote_code: Run the Python code that comes with the model. Read that code first.
    """
    from probestack.detector.inputs import LoadOptions
    from probestack.detector.recalibrate import recalibrate_detector

    given = {"path": data, "limit": limit, **reading.model_dump(), **labels.model_dump()}
    options = LoadOptions.parse(
        {"dtype": dtype, "engine": engine, "gpus": gpus, "trust_remote_code": trust_remote_code}
    )
    print(recalibrate_detector(detector, DatasetConfig.parse(given), out, model, options))


COMMANDS = (recalibrate,)
