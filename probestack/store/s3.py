"""Keep a store in an S3 bucket. Credentials and the endpoint come from boto3's usual places."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from probestack.errors import StoreError, TransientError

try:
    import boto3
    import botocore.session
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
    from botocore.exceptions import ConnectionError as Unreachable
    from botocore.handlers import add_expect_header
except ImportError:
    raise StoreError("A store on S3 needs boto3; install probestack with its 's3' extra.") from None

# One put holds at most 5 GB. Larger objects than the threshold go in parts.
_TRANSFER = TransferConfig(
    multipart_threshold=64 * 2**20,
    multipart_chunksize=64 * 2**20,
    preferred_transfer_client="classic",
)

# Many S3-compatible servers refuse the checksums that boto3 adds by default, and a store has its
# own. Only the default changes here: each entry is (key in the AWS configuration file, environment
# variable, default, conversion), so a user's own setting still wins.
_CHECKSUM_DEFAULTS = {
    name: (name, f"AWS_{name.upper()}", "when_required", None)
    for name in ("request_checksum_calculation", "response_checksum_validation")
}


class S3Files:
    """The `Files` of a store on S3. The server must honour conditional puts (`If-None-Match`)."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._store_errors():
            settings = Config(max_pool_connections=32, retries={"mode": "standard"})
            session = botocore.session.Session(session_vars=_CHECKSUM_DEFAULTS)
            self._client = boto3.Session(botocore_session=session).client("s3", config=settings)
        # After "Expect: 100-continue", a refused or empty put can stall its connection.
        self._client.meta.events.unregister("before-call.s3", add_expect_header)

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise (TransientError if _is_transient(error) else StoreError)(
                f"{self.location} cannot be used ({error}); "
                "check the bucket, your credentials and AWS_ENDPOINT_URL."
            ) from None

    def _object(self, path: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        end = "" if length is None else start + length - 1
        part = {"Range": f"bytes={start}-{end}"} if start or length else {}
        with self._store_errors():
            try:
                return self._client.get_object(**self._object(path), **part)["Body"].read()
            except ClientError as error:
                if _code(error) == "NoSuchKey":
                    raise FileNotFoundError(path) from None
                if _code(error) == "InvalidRange":
                    return b""
                raise

    def write(self, path: str, data: bytes | memoryview) -> None:
        with self._store_errors():
            self._client.upload_fileobj(io.BytesIO(data), **self._object(path), Config=_TRANSFER)

    def replace(self, path: str, data: bytes | memoryview) -> None:
        # An object never appears in part.
        self.write(path, data)

    def create(self, path: str, data: bytes, tries: int = 5) -> bool:
        with self._store_errors():
            try:
                self._client.put_object(**self._object(path), Body=data, IfNoneMatch="*")
            except ClientError as error:
                if _code(error) == "ConditionalRequestConflict" and tries:
                    # Another put was in flight, and it may yet fail.
                    return self.create(path, data, tries - 1)
                if _code(error) == "PreconditionFailed":
                    return False
                raise
        return True

    def _list(self, prefix: str, **options: str) -> list[str]:
        """List the keys under `prefix`, relative to it. With a delimiter, list the folders too."""
        start = self._prefix + prefix
        with self._store_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=start, **options
            )
            keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return sorted(key.removeprefix(start) for key in keys if key and key != start)

    def names(self, folder: str) -> list[str]:
        inside = self._list(f"{folder}/" if folder else "", Delimiter="/")
        return sorted(name.rstrip("/") for name in inside)

    def walk(self, folder: str = "") -> list[str]:
        prefix = f"{folder}/" if folder else ""
        return [prefix + path for path in self._list(prefix) if not path.endswith("/")]

    def remove(self, path: str) -> None:
        with self._store_errors():
            for key in [*(f"{path}/{name}" for name in self._list(f"{path}/")), path]:
                self._client.delete_object(**self._object(key))

    def move(self, path: str, target: str) -> None:
        parent, _, name = path.rpartition("/")
        suffixes = [f"/{inner}" for inner in self._list(f"{path}/")]
        if not suffixes and name in self.names(parent):
            suffixes = [""]
        # All is copied before anything is deleted, so that an interruption loses nothing.
        with self._store_errors():
            for suffix in suffixes:
                source = self._object(path + suffix)
                self._client.copy(source, **self._object(target + suffix), Config=_TRANSFER)
            for suffix in suffixes:
                self._client.delete_object(**self._object(path + suffix))

    def require_atomic_create(self) -> None:
        """Do nothing, since `create_store` tests the server's conditional puts."""

    def free_bytes(self) -> None:
        return None


def _is_transient(error: Any) -> bool:
    if isinstance(error, ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    return isinstance(error, Unreachable | HTTPClientError)


def _code(error: Any) -> str:
    return error.response["Error"]["Code"]
