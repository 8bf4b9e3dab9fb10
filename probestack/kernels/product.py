"""Multiply by matrices that are packed once, such as a layer's weights or a probe's features."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probestack.kernels.library import call_kernel, has_kernels_for, load_library


def has_fast_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether these products are known to beat oneDNN's. They are tuned only for AVX2."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and has_kernels_for(device, dtype)


@dataclass(frozen=True)
class PackedMatrices:
    """Matrices of float32 or bfloat16 on a CPU, whose products are computed in float32."""

    panels: Tensor
    """The values, as (matrix, panel, input, output of the panel)."""
    n_outputs: int
    chosen: Tensor
    """The indices of the matrices that are still in use."""

    @classmethod
    def of(cls, matrices: Tensor) -> "PackedMatrices":
        """Pack matrices of shape (matrix, output, input), which may have any strides."""
        (n_matrices, n_outputs, n_inputs), library = matrices.shape, load_library()
        if not (library and has_kernels_for(matrices.device, matrices.dtype)):
            raise RuntimeError(f"There is no kernel for {matrices.dtype} on {matrices.device}.")
        width = library.panel_width()
        panels = matrices.new_empty(n_matrices, -(-n_outputs // width), n_inputs, width)
        call_kernel(
            "pack",
            matrices.dtype,
            matrices=matrices,
            panels=panels,
            n_matrices=n_matrices,
            n_outputs=n_outputs,
            n_inputs=n_inputs,
            matrix_stride=matrices.stride(0),
            output_stride=matrices.stride(1),
            input_stride=matrices.stride(2),
        )
        return cls(panels, n_outputs, torch.arange(n_matrices))

    def only(self, kept: Tensor) -> "PackedMatrices":
        return replace(self, chosen=self.chosen[kept])

    def multiply(self, rows: Tensor) -> Tensor:
        """Apply each matrix to its rows: (matrix, row, input) gives (matrix, row, output)."""
        n_matrices, n_rows, n_inputs = rows.shape
        # The kernel reads raw memory, and checks nothing.
        if (n_matrices, n_inputs) != (self.chosen.shape[0], self.panels.shape[2]):
            raise RuntimeError(f"Rows of shape {tuple(rows.shape)} do not fit these matrices.")
        rows = rows.to("cpu", torch.float32).contiguous()
        result = rows.new_empty(n_matrices, n_rows, self.n_outputs)
        if not rows.numel():
            return result.zero_()
        call_kernel(
            "multiply",
            self.panels.dtype,
            rows=rows,
            panels=self.panels,
            chosen=self.chosen,
            result=result,
            n_matrices=n_matrices,
            n_rows=n_rows,
            n_outputs=self.n_outputs,
            n_inputs=n_inputs,
        )
        return result
