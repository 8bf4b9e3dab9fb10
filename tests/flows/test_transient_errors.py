"""Which errors are worth a retry."""

import errno
from concurrent.futures import CancelledError

import botocore.exceptions
import httpx
import polars as pl
import pytest
import torch
from distributed import KilledWorker
from distributed.client import ClosedClientError, FutureCancelledError
from distributed.comm import CommClosedError

from probestack.errors import ModelError, StoreError, TransientError, is_bug, is_transient


def http_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def test_errors_of_files_networks_workers_devices_and_memory_are_transient():
    for error in (
        TransientError(),
        OSError(errno.ESTALE, "Stale file handle"),
        TimeoutError(),
        MemoryError(),
        CancelledError(),
        FutureCancelledError("shard", "scheduler-connection-lost"),
        KilledWorker("shard", None, 3),
        CommClosedError(),
        ClosedClientError(),
        httpx.ReadTimeout(""),
        httpx.ConnectError(""),
        http_error(503),
        botocore.exceptions.EndpointConnectionError(endpoint_url=""),
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("CUDA driver error: unknown error"),
        RuntimeError("HIP error: unspecified launch failure"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ):
        assert (is_transient(error), is_bug(error)) == (True, False), repr(error)


def test_any_other_error_of_a_library_or_of_python_is_a_bug():
    for error in (
        *(kind() for kind in (TypeError, KeyError, AssertionError, AttributeError, IndexError)),
        ValueError("out of memory"),
        NotImplementedError(),
        RecursionError(),
        RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
        RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"),
        pl.exceptions.ColumnNotFoundError(),
        http_error(422),
    ):
        assert (is_transient(error), is_bug(error)) == (False, True), repr(error)


@pytest.mark.parametrize("error", [StoreError(), ModelError("CUDA error: out of memory")])
def test_our_own_errors_are_neither(error):
    assert (is_transient(error), is_bug(error)) == (False, False)
