"""Compile the kernels for this processor once, and load them. Without a compiler, torch is used."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import struct
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from platformdirs import user_cache_path
from torch import Tensor

_FOLDER = Path(__file__).parent
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-march=native",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-fvisibility-inlines-hidden",
)

_logger = logging.getLogger(__name__)


def has_kernels_for(device: torch.device, dtype: torch.dtype) -> bool:
    return _suits_kernels(device, dtype) and load_library() is not None


def note_on_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return a sentence for the user, if the kernels would help here but cannot be built."""
    if _suits_kernels(device, dtype) and load_library() is None:
        return (
            "The CPU kernels cannot be built, so torch does their work more slowly. They need "
            "GCC's c++, and a cache folder that can be written to."
        )
    return None


def _suits_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in (torch.float32, torch.bfloat16)


def call_kernel(name: str, dtype: torch.dtype, **fields: Tensor | float | None) -> None:
    """Call a kernel on torch's threads. The fields must be in the order of its struct.

    A tensor becomes its address, None a null pointer, an int an int64 and a float a double.
    """
    values = [
        each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields.values()
    ]
    layout = "".join("d" if isinstance(each, float) else "q" for each in fields.values())
    kernel = getattr(load_library(), f"{name}_{str(dtype).removeprefix('torch.')}")
    kernel(struct.pack(layout, *values), torch.get_num_threads())


@cache
def load_library() -> ctypes.CDLL | None:
    """Return the compiled kernels, or None if they cannot be built here."""
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS]
    path = user_cache_path("probestack") / "kernels" / f"{_identity(command)}.so"
    try:
        if not path.exists():
            _compile(command, path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        _logger.info("The CPU kernels could not be built, so torch does their work: %s", reason)
        return None


def _identity(command: list[str]) -> str:
    """Hash all that the library depends on. Machines of several kinds may share a home folder."""
    sources = [path.read_text() for path in sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])]
    facts = command, sources, platform.libc_ver(), sorted(torch.cpu.get_capabilities().items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _compile(command: list[str], path: Path) -> None:
    """Build beside the target and rename, since several workers may do this at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        sources = sorted(_FOLDER.glob("*.cpp"))
        subprocess.run(
            [*command, *sources, "-o", built], check=True, capture_output=True, text=True
        )
        built.replace(path)
