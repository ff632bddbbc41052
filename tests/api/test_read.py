import numpy as np
import pandas as pd
import pytest

import dz

FRAME = pd.DataFrame({"a": [1]})


@pytest.mark.parametrize(
    ("function", "first", "options", "named"),
    [
        *((dz.read_parquet, paths, {}, "path") for paths in (None, 3, "", [], [None], b"a", "a\0b")),
        *((dz.read_parquet, "a", {"columns": columns}, "columns") for columns in ([], ["a", "a"], dz.numeric())),
        (dz.read_parquet, "a", {"decode": "yes"}, "decode"),
        (dz.read_parquet, "gs://b/a", {"storage_options": "anon"}, "storage_options"),
        (dz.read_files, "a", {"format": "png"}, "format"),
        (dz.read_files, "a", {"format": ["npy"]}, "format"),
        (dz.read_files, "a", {"on_error": "ignore"}, "on_error"),
        (dz.read_files, "a", {"read": 3}, "read"),
        (dz.read_files, "a", {"version": 2}, "version"),
        (dz.read_files, "a", {"names": ["a", "a"]}, "names"),
        (dz.read_files, "a", {"trusted": "no"}, "trusted"),
        (dz.read_files, "a", {"squeeze": 0}, "squeeze"),
        (dz.from_numpy, FRAME, {}, "DataFrame"),
        (dz.from_pandas, np.ones(2), {}, "ndarray"),
        (dz.from_pandas, FRAME, {"decode": None}, "decode"),
        (dz.from_dask, {}, {}, "mapping"),
        (dz.from_dask, {"a": [[1], [2, 3]]}, {}, '"a"'),
        (dz.zip, "a.csv", {}, "two or more"),
    ],
)
def test_a_bad_argument_is_refused_at_once_and_by_name(function, first, options, named):
    with pytest.raises(dz.ArgumentError, match=named):
        function(first, **options)
