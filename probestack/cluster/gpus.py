"""Find the GPUs of this machine, and divide them among workers."""

import os
from itertools import takewhile

from probestack.errors import ConfigError

# These are the device files of NVIDIA's driver, of AMD's, and of either one under WSL.
_GPU_DEVICES = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"
_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def may_have_gpus() -> bool:
    """Return whether this machine has a GPU's driver, without importing torch."""
    return any(map(os.path.exists, _GPU_DEVICES))


def visible_gpus() -> list[str]:
    """Return the name by which a worker can select each GPU that this process may use.

    ROCm applies ROCR_VISIBLE_DEVICES first, and numbers the remaining GPUs from 0. It selects among
    those by HIP_VISIBLE_DEVICES or, if that is unset, by CUDA_VISIBLE_DEVICES. Workers inherit the
    first variable, so its entries are not the names that they need.
    """
    if not may_have_gpus():
        return []  # This saves the seconds that importing torch takes.
    import torch

    count = torch.cuda.device_count()
    selection = (torch.version.hip and os.environ.get(_HIP)) or os.environ.get(_CUDA)
    if not (count and selection):
        return [str(index) for index in range(count)]
    names = [name.strip() for name in selection.split(",")]
    # CUDA may show a process only one of several MIG instances, but each worker can have its own.
    return list(takewhile(_is_mig_instance, names)) or names[:count]


def gpu_sets(gpus: list[str], size: int) -> list[str]:
    """Divide the GPUs into comma-separated sets of `size`, one for each worker that extracts."""
    if 0 < len(gpus) < size:
        raise ConfigError(
            f"Each worker is to have {size} GPUs, and {len(gpus)} can be seen; "
            f"lower gpus_per_worker, or check {_CUDA} (on ROCm, also {_HIP} and "
            "ROCR_VISIBLE_DEVICES)."
        )
    if size > 1 and any(map(_is_mig_instance, gpus)):
        import torch

        if (count := torch.cuda.device_count()) < size:
            raise ConfigError(
                f"Each worker is to have {size} GPUs, and CUDA shows a process only {count} of "
                "these MIG instances; lower gpus_per_worker, or use whole GPUs."
            )
    return [",".join(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]


def gpu_settings(gpu_set: str) -> dict[str, str]:
    """Return the environment variables that confine a worker to a set of GPUs, of either vendor."""
    return {_CUDA: gpu_set, _HIP: gpu_set}


def _is_mig_instance(name: str) -> bool:
    return name.startswith("MIG-")
