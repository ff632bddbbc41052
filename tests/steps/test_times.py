import numpy as np
import pandas as pd
import pytest

import dz
from dz.steps.times import local_times, zone_named


@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/St_Johns", "Australia/Lord_Howe", "Asia/Kathmandu", "UTC"])
def test_local_times_equal_those_of_pandas_around_every_change_of_the_clocks(zone):
    times = pd.date_range("2023-12-31", "2025-01-02", freq="29min").append(pd.to_datetime(["1969-07-20 20:17", None]))
    expected = times.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    np.testing.assert_array_equal(local_times(times.to_numpy(), zone_named(zone)), expected.to_numpy())


def test_times_beyond_the_years_of_datetime_keep_the_last_offset():
    times = np.array([["12000-01-01T00"]], "M8[h]")
    assert local_times(times, zone_named("Asia/Tokyo")) == times + np.timedelta64(9, "h")


@pytest.mark.parametrize("zone", ["Europe/Atlantis", "../etc/passwd", "", "Europe", 1])
def test_an_unknown_zone_raises_at_once(zone):
    with pytest.raises(dz.ArgumentError, match="there is no time zone"):
        dz.from_numpy({"t": np.zeros(1, "M8[s]")}).time_features("t", zone=zone)


def test_plain_dates_have_no_zone():
    with pytest.raises(dz.StepError, match="no time of day"):
        dz.from_numpy({"t": np.zeros(1, "M8[D]")}).time_features("t", zone="America/Lima").head()
