"""Features from the columns of a node table. Each column has an encoder: plain JSON that is fitted once."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from hetkern.data.files import check_bytes, notice
from hetkern.data.tables import cells
from hetkern.data.tables.description import Nodes
from hetkern.data.tables.headers import fold
from hetkern.data.tables.numbers import read_numbers
from hetkern.data.tables.table import Table
from hetkern.graph.fields import quiet_sparse

Encoder = dict[str, Any]
# With more indicator columns than this, features are sparse.
MAX_DENSE_INDICATORS = 64


def feature_columns(table: Table, nodes: Nodes) -> list[tuple[str, str]]:
    """The (role, column) of each feature."""
    roles = {"numbers": nodes.numbers, "categories": nodes.categories, "text": nodes.text}
    return [(role, name) for role, names in roles.items() for name in table.expand(names)]


def read_features(
    table: Table, nodes: Nodes, fit_on: np.ndarray, given: list[Encoder] | None
) -> tuple[np.ndarray | torch.Tensor, list[Encoder]]:
    """The features and their encoders: those given, or else new ones fitted to the rows that `fit_on` marks."""
    columns = feature_columns(table, nodes)
    if given is not None:
        columns = _in_fitted_order(table, columns, given)
    numeric = [name for role, name in columns if role == "numbers"]
    numbers = dict(zip(numeric, read_numbers(table, numeric, nodes.fill == "mean"), strict=True))
    dense, sparse, encoders = [np.empty((len(table), 0), np.float32)], [], []
    for nth, (role, name) in enumerate(columns):
        encoder: Encoder = {"role": role, "column": fold(name)} if given is None else given[nth]
        if role == "numbers":
            if given is None:
                encoder |= _fit_numbers(table, name, numbers[name][fit_on], nodes.scale)
            dense.append(_scaled(table, name, numbers.pop(name), encoder))
        else:
            present, texts = _indicators(table, name, role == "text")
            if given is None:
                encoder["values"] = _commonest(present[np.flatnonzero(fit_on)], texts, nodes.max_values)
                if not encoder["values"]:
                    notice("%s: column %r is empty, and gives no features", table.name, name)
            place = _places(texts, pa.array(encoder["values"], cells.TEXT))
            known = np.flatnonzero(place >= 0)
            if role == "categories" and len(known) < len(texts) and (given or len(known) == nodes.max_values):
                counts = len(texts) - len(known), len(encoder["values"])
                notice("%s: column %r: %d value(s) beyond the %d fitted ones get no feature", table.name, name, *counts)
            sparse.append(present @ _ones(known, place[known], (len(texts), len(encoder["values"]))))
        encoders.append(encoder)
    indicators = sum(block.shape[1] for block in sparse)
    if not indicators and not numeric:
        raise ValueError(f"{table.name}: the columns {[name for _, name in columns]} are empty")
    if indicators > MAX_DENSE_INDICATORS:
        return _side_by_side([scipy.sparse.csr_array(np.hstack(dense)), *sparse]), encoders
    check_bytes(f"{table.name}: the features", 4 * len(table) * indicators)
    return np.hstack([*dense, *(block.toarray() for block in sparse)]), encoders


@quiet_sparse()
def _side_by_side(blocks: list[scipy.sparse.csr_array]) -> torch.Tensor:
    """A tensor, since `HeteroGraph` would sort all the entries of a SciPy matrix again."""
    x = scipy.sparse.hstack(blocks, format="csr")
    x.sort_indices()
    return torch.sparse_csr_tensor(x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data, x.shape)


def _in_fitted_order(table: Table, columns: list[tuple[str, str]], given: list[Encoder]) -> list[tuple[str, str]]:
    fitted = [(encoder["role"], encoder["column"]) for encoder in given]
    now = [(role, fold(name)) for role, name in columns]
    if now == fitted:
        return columns
    if sorted(now) != sorted(fitted):
        changed = ", ".join(f"{name!r} in {role}" for role, name in sorted(set(now) ^ set(fitted)))
        raise ValueError(f"{table.name}: the feature columns differ from the fitted ones by {changed}")
    return [columns[now.index(key)] for key in fitted]


def _fit_numbers(table: Table, name: str, values: np.ndarray, scale: bool) -> Encoder:
    if np.isnan(values).all(0).any():
        raise ValueError(f"{table.name}: column {name!r} has no number to learn from")
    mean, spread = np.nanmean(values, 0), np.nanstd(values, 0)
    constant = np.nanmin(values, 0) == np.nanmax(values, 0)
    return {"mean": mean.tolist(), "spread": np.where(constant, 1, spread).tolist() if scale else None}


def _scaled(table: Table, name: str, values: np.ndarray, encoder: Encoder) -> np.ndarray:
    mean, gaps = np.array(encoder["mean"]), np.isnan(values)
    if values.shape[1] != len(mean) and not gaps.all():
        raise ValueError(f"{table.name}: column {name!r} has lists of {values.shape[1]} numbers, not of {len(mean)}")
    values = np.where(gaps, mean, values)
    return (values if encoder["spread"] is None else (values - mean) / encoder["spread"]).astype(np.float32)


def _places(texts: pa.Array, fitted: pa.Array) -> np.ndarray:
    """Each text's place among the fitted ones, or -1. One gap in a column makes pandas write its 1 as 1.0."""
    places = pc.index_in(texts, fitted)
    if places.null_count:
        whole = (pc.replace_substring_regex(own, r"^(-?\d+)\.0$", r"\1") for own in (texts, fitted))
        places = pc.coalesce(places, pc.index_in(*whole))
    return cells.as_numpy(places.fill_null(-1))


def _ones(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)
    matrix.data[:] = 1  # repeats were summed
    return matrix


def _indicators(table: Table, name: str, words: bool) -> tuple[scipy.sparse.csr_array, pa.Array]:
    """Which rows hold each distinct value or word, in lower case, and those values."""
    values = table.values(name, words)
    texts = cells.folded(values.texts).dictionary_encode()
    shape = len(table), len(texts.dictionary)
    return _ones(values.row_numbers(), cells.as_numpy(texts.indices)[values.codes], shape), texts.dictionary


def _commonest(present: scipy.sparse.csr_array, texts: pa.Array, limit: int) -> list[str]:
    uses = pa.table({"rows": np.bincount(present.indices, minlength=len(texts)), "text": texts})
    ranked = uses.filter(pc.greater(uses["rows"], 0)).sort_by([("rows", "descending"), ("text", "ascending")])
    return sorted(ranked["text"][:limit].to_pylist())
