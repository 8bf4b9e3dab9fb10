"""Define the command that fits a detector to a user's own labelled rows."""

from probestack.cli.flags import LabelFlags, LoadingConfig, LoadingFlags, ReadFlags
from probestack.config.data import ReadOptions
from probestack.config.experiment import DatasetConfig
from probestack.config.labels import LabelConfig


def recalibrate(
    detector: str,
    /,
    *,
    data: str,
    out: str,
    limit: int | None = None,
    loading: LoadingFlags = LoadingConfig(),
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
    """
    from probestack.detector.inputs import LoadOptions
    from probestack.detector.recalibrate import recalibrate_detector

    given = {"path": data, "limit": limit, **reading.model_dump(), **labels.model_dump()}
    options = LoadOptions.parse(loading.model_dump(exclude={"model"}))
    print(recalibrate_detector(detector, DatasetConfig.parse(given), out, loading.model, options))


COMMANDS = (recalibrate,)
