"""Numbers the distinct cells of a column in the order of their first use: most of the time that a long table takes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from hetkern.backend import why_unusable

MAX_CELLS = 2**31 - 1


def number_cells(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """int32 codes, and the cell that each stands for. The column is of integers or `large_string`, with no nulls."""
    if len(column) > MAX_CELLS:
        raise ValueError(f"there are {len(column):,} values, over the limit of {MAX_CELLS:,} for a column")
    if pa.types.is_integer(column.type):
        numbers = column.to_numpy()
        if len(numbers) and numbers.min() >= 0 and numbers.max() <= 4 * len(numbers):
            return _number_small_integers(numbers)
    elif why_unusable("cpu") is None:
        return _number_texts(column)
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary


def gathered(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`values[places]`, without the int64 copy that numpy makes of int32 places."""
    return places if np.array_equal(values, np.arange(len(values))) else pc.take(values, places).to_numpy()


def _number_small_integers(numbers: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """They can index an array, which is several times as fast as hashing them."""
    count = len(numbers)
    table = np.full(int(numbers.max()) + 1, count, np.int32)
    np.minimum.at(table, numbers, np.arange(count, dtype=np.int32))
    used = numbers[np.sort(table[table < count])]
    table[used] = np.arange(len(used))
    return gathered(table, numbers).astype(np.int32, copy=False), pa.array(used)


def _number_texts(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    chunks = [(chunk.buffers(), chunk) for chunk in column.chunks if len(chunk)]
    places = [(ends.address + 8 * c.offset, text.address if text else 0, len(c)) for (_, ends, text), c in chunks]
    # Only the pages that the distinct texts fill are ever touched.
    codes, offsets = np.empty(len(column), np.int32), np.empty(len(column) + 1, np.int64)
    text = np.empty(column.nbytes, np.uint8)
    outputs = map(torch.from_numpy, (codes, offsets, text))
    count = torch.ops.hetkern_cpu.number_texts(torch.tensor(places, dtype=torch.int64), *outputs)
    buffers = pa.py_buffer(offsets[: count + 1]), pa.py_buffer(text[: offsets[count]])
    return codes, pa.LargeStringArray.from_buffers(count, *buffers)
