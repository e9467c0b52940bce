"""Joining the data frames that the ranks have returned, in rank order."""

from importlib.util import find_spec
from typing import Any


def join_arrow(tables: list[Any], *, may_be_pandas: bool) -> Any:
    """With ``may_be_pandas``, parts that pandas has written are joined by pandas, since Arrow knows no index."""
    import pyarrow

    if may_be_pandas and find_spec("pandas") and all(table.schema.pandas_metadata for table in tables):
        return join_pandas([table.to_pandas() for table in tables])
    return pyarrow.concat_tables(_with_rows(tables), promote_options="default")


def join_pandas(frames: list[Any]) -> Any:
    import pandas

    frames = _with_rows(frames)
    # An index that counts from 0 in every part only numbers the rows. Any other says which row is which.
    numbered = all(each.index.name is None and each.index.equals(pandas.RangeIndex(len(each))) for each in frames)
    return pandas.concat(frames, ignore_index=numbered)


def _with_rows(frames: list[Any]) -> list[Any]:
    """The column types of an empty frame are often guesses, and would change those of the whole."""
    return [frame for frame in frames if len(frame)] or [max(frames, key=lambda frame: frame.shape[1])]
