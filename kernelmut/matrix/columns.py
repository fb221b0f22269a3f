"""Convert Arrow columns to NumPy arrays and records in bulk. A matrix has too many rows for a Python loop."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kernelmut.matrix.rows import Row

_RowT = TypeVar("_RowT", bound=Row)
_SEPARATOR = "\0"


def positions(column: pa.ChunkedArray, known: Sequence[object]) -> NDArray[np.int32]:
    """The index in `known` of each value of a column, or -1 for a value that is not there."""
    if pa.types.is_dictionary(column.type):
        words = column.combine_chunks()
        return np.asarray(positions(words.dictionary, known).take(words.indices.to_numpy()))
    found = pc.index_in(column, value_set=pa.array(known, column.type))
    return np.asarray(found.fill_null(-1).to_numpy())


def group_rows(owners: NDArray[np.int32], groups: int) -> list[NDArray[np.intp]]:
    """For each group, the indices of its rows in order. `owners` gives each row's group, or -1 for none."""
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.searchsorted(owners[order], np.arange(groups, dtype=owners.dtype)))[1:]


def to_rows(record: type[_RowT], table: pa.Table) -> list[_RowT]:
    """A table as a list of records.

    Equal values share one object, which saves most of the time and memory.
    """
    columns = [_shared_values(column.combine_chunks()).tolist() for column in table.columns]
    # This is `record._make` without a Python call for each row.
    return list(map(tuple.__new__, itertools.repeat(record), zip(*columns, strict=True)))


def distinct_values(column: pa.Array) -> tuple[NDArray[np.object_], NDArray[np.int32]]:
    """A column's distinct values, and for each row the index of its value among them."""
    distinct: list[object]
    if column.type == pa.list_(pa.string()):
        # Arrow cannot dictionary-encode lists, so join each list into one string first.
        encoded = pc.binary_join(column, _SEPARATOR).dictionary_encode()
        distinct = [text.split(_SEPARATOR) if text else [] for text in encoded.dictionary.to_pylist()]
    else:
        is_encoded = pa.types.is_dictionary(column.type)
        encoded = column if is_encoded else column.dictionary_encode(null_encoding="encode")
        distinct = encoded.dictionary.to_pylist()
    return np.fromiter(distinct, object), encoded.indices.to_numpy()


def _shared_values(column: pa.Array) -> NDArray[np.object_]:
    if column.type in (pa.list_(pa.int64()), pa.list_(pa.float64())):
        return np.fromiter(column.to_pylist(), object)
    distinct, places = distinct_values(column)
    return np.asarray(distinct.take(places))
