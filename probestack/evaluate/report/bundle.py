"""Bundle a script with Vega. That takes seconds, so the result is kept in the user's cache."""

import gzip
import hashlib
import zlib
from contextlib import suppress
from importlib.metadata import version

from platformdirs import user_cache_path

from probestack.store.files import replace_file


def with_vega(script: str) -> str:
    """Bundle a script with vl-convert's copies of Vega, Vega-Lite and Vega-Embed."""
    key = hashlib.sha256(f"{version('vl-convert-python')}\n{script}".encode()).hexdigest()[:32]
    kept = user_cache_path("probestack") / "report-scripts" / f"{key}.js.gz"
    # gzip holds a checksum, so a damaged file is made again like a missing one.
    with suppress(OSError, EOFError, zlib.error):
        if bundle := gzip.decompress(kept.read_bytes()).decode():
            return bundle
    import vl_convert

    bundle = vl_convert.javascript_bundle(script)
    with suppress(OSError):
        replace_file(kept, gzip.compress(bundle.encode(), compresslevel=1))
    return bundle
