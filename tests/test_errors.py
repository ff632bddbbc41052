import pickle

import pytest

import dz
from dz.errors import warn


def test_a_warning_points_at_the_users_line_through_any_of_dzs_frames(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    with pytest.warns(dz.DzWarning) as caught:
        dz.read_csv([tmp_path / "a.csv", tmp_path / "*.csv"]).head()
    (tmp_path / "b.csv").write_text("a,b,c\n1\n2\n")
    with pytest.warns(dz.DzWarning) as also:
        dz.read_csv(tmp_path / "b.csv").head()
    assert {each.filename for each in [*caught, *also]} == {__file__}


def test_a_hint_travels_with_its_error_and_its_warning():
    assert pickle.loads(pickle.dumps(dz.SourceError("bad", hint={"encoding": ...}))).hint == {"encoding": ...}
    with pytest.warns(dz.DzWarning) as caught:
        warn("odd", hint={"header": False})
    assert caught[0].message.hint == {"header": False}
