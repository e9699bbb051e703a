"""A `for` loop with run-time bounds, which the compiler can pipeline and the interpreter can run."""

from typing import Any

import triton.language as tl

from hetkern.backend import interpreting


def _interpreted_range(*bounds: Any, **_: Any) -> range:
    # Triton 3.6's interpreter calls int() on a one-element array, which NumPy 2.4 refuses.
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


loop = _interpreted_range if interpreting() else tl.range
