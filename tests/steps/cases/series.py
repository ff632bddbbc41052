"""Steps on series. Rows come sorted by their group, but are served in the order given, so some are not `served`."""

import numpy as np

from tests.steps.contract import COLUMNS, FRAME, Case

BY_K = FRAME.sort_values("k", kind="stable")
GROUPS = BY_K.groupby("k")
LOCAL_HOURS = FRAME["t"].dt.tz_localize("UTC").dt.tz_convert("America/St_Johns").dt.hour.to_numpy()


def runs(values, size):
    return np.lib.stride_tricks.sliding_window_view(values, size, axis=0)


def standardized(values):
    return (values - values.mean()) / values.std(ddof=0)


CASES = {
    "lag and rolling": Case(
        lambda p: p.lag("a", [1, 30], order="t").rolling("a", 24, "std", order="t"),
        lambda: {"a_lag30": FRAME["a"].shift(30).to_numpy(), "a_std24": FRAME["a"].rolling(24).std().to_numpy()},
    ),
    "lag and rolling by group": Case(
        lambda p: p.lag("id", 2, by="k").rolling("b", 3, "max", by="k"),
        lambda: {"id_lag2": GROUPS["id"].shift(2).to_numpy(), "b_max3": GROUPS["b"].rolling(3).max().to_numpy()},
        False,
    ),
    "impute forward": Case(lambda p: p.impute("b", "forward", order="t"), lambda: {"b": FRAME["b"].ffill().to_numpy()}),
    "window with several targets": Case(
        lambda p: p.window("a", 5, target=["a", "k"], horizon=range(1, 4)),
        lambda: {"target": runs(FRAME[["a", "k"]].to_numpy()[5:], 3).transpose(0, 2, 1)},
        False,
    ),
    "window with padding": Case(
        lambda p: p.window("a", 5, stride=2, pad=True),
        lambda: {
            "a": runs(np.pad(COLUMNS["a"], (4, 0)), 5)[::2],
            "window_mask": runs(np.arange(-4, len(FRAME)) >= 0, 5)[::2],
        },
    ),
    "standardize by group": Case(
        lambda p: p.standardize(["a", "b"], by="k"),
        lambda: {name: FRAME.groupby("k")[name].transform(standardized).to_numpy() for name in "ab"},
    ),
    "time_features in a zone": Case(
        lambda p: p.time_features("t", parts="hour", zone="America/St_Johns"),
        lambda: {"t": np.column_stack([wave(LOCAL_HOURS * np.pi / 12) for wave in (np.sin, np.cos)]).astype("f4")},
    ),
}
