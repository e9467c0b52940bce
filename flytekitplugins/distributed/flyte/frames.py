"""Joining the data frames that the ranks have returned, in rank order."""

from collections.abc import Sequence
from typing import Any

from flytekit import StructuredDataset


def join_pandas(parts: Sequence[StructuredDataset]) -> Any:
    import pandas

    frames = _with_rows([part.open(pandas.DataFrame).all() for part in parts])
    # An index that counts from 0 in every part only numbers the rows. Any other says which row is which.
    numbered = all(each.index.name is None and each.index.equals(pandas.RangeIndex(len(each))) for each in frames)
    return pandas.concat(frames, ignore_index=numbered)


def join_arrow(parts: Sequence[StructuredDataset]) -> Any:
    import pyarrow

    tables = _with_rows([part.open(pyarrow.Table).all() for part in parts])
    return pyarrow.concat_tables(tables, promote_options="default")


def _with_rows(frames: list[Any]) -> list[Any]:
    """The column types of an empty frame are often guesses, and would change those of the whole."""
    return [frame for frame in frames if len(frame)] or [max(frames, key=lambda frame: frame.shape[1])]
