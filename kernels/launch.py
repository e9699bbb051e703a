"""The decorator for functions that the host launches."""

import functools
from collections.abc import Callable
from typing import Any

import triton


def launchable(**options: Any) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit(**options)`, with multiplications and additions fused at every launch.

    Left to Triton, 3.9 warns that its default will change, and 3.10 is to stop fusing them. Its environment variable
    would reach the program's other kernels too.
    """

    def decorate(function: Callable[..., None]) -> Any:
        kernel = triton.jit(function, **options)
        kernel.run = functools.partial(kernel.run, enable_fp_fusion=True)
        return kernel

    return decorate
