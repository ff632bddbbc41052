import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dz

DELETED_ROWS = {"storageType": "i", "cardinality": 1}


@pytest.fixture
def table(tmp_path):
    """A folder of three Parquet files: `0`, `1` and `2`, under a partition whose name needs quoting in a log."""
    (tmp_path / "t" / "k=a b").mkdir(parents=True)
    for number in range(3):
        pq.write_table(pa.table({"a": [number]}), tmp_path / "t" / "k=a b" / f"{number}.parquet")
    return tmp_path / "t"


def action(kind, number, **more):
    return {kind: {"path": f"k=a%20b/{number}.parquet", **more}}


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    lines = [{"commitInfo": {}}, *actions]
    (table / "_delta_log" / f"{version:020}.json").write_text("".join(json.dumps(line) + "\n" for line in lines))


def values(paths, **options):
    return dz.read_parquet(paths, **options).head()["a"].tolist()


def test_a_delta_table_that_was_only_appended_to_is_read(table):
    commit(table, 0, action("add", 0))
    commit(table, 1, action("add", 1), action("add", 2))
    assert values(table) == [0, 1, 2]


@pytest.mark.parametrize("below", ["", "*/*.parquet", "**", "k=a b"])
def test_files_that_a_delta_log_removes_are_refused(table, below):
    commit(table, 0, action("add", 0), action("add", 1))
    commit(table, 1, action("remove", 0), action("add", 2))
    with pytest.raises(dz.SourceError, match=r'Delta table.*1 of these 3 files.*"k=a b/0\.parquet".*file_uris'):
        values(table / below)


def test_a_delta_table_in_a_bucket_is_checked_too(table, bucket):
    commit(table, 0, action("add", 1))
    with pytest.raises(dz.SourceError, match="Delta table"):
        values(bucket.upload(table), storage_options=bucket.options)


def test_the_live_files_can_be_listed_and_a_vacuumed_table_is_read(table):
    commit(table, 0, action("add", 0), action("add", 1))
    commit(table, 1, action("remove", 0), action("add", 2))
    files = sorted(table.glob("k=*/*.parquet"))
    assert values(files[1:]) == [1, 2]
    with pytest.warns(dz.DzWarning, match="no longer part"):
        assert values(files[:2]) == [0, 1]
    files[0].unlink()
    assert values(table) == [1, 2]


def test_rows_that_a_deletion_vector_removes_are_refused_even_in_a_list(table):
    commit(table, 0, *(action("add", number) for number in range(3)))
    commit(table, 1, action("add", 1, deletionVector=DELETED_ROWS), action("remove", 1))
    for paths in (table, sorted(table.glob("k=*/*.parquet"))):
        with pytest.raises(dz.SourceError, match="deletes rows from 1 of its files"):
            values(paths)


def test_a_checkpoint_stands_for_the_commits_that_were_cleaned_up(table):
    commit(table, 11, action("add", 2))
    with pytest.warns(dz.DzWarning, match="Delta table whose log dz cannot follow"):
        values(table)
    checkpoint = table / "_delta_log" / f"{10:020}.checkpoint.parquet"
    additions = [action("add", number, size=1)["add"] for number in (0, 1)]
    pq.write_table(pa.table({"add": [None, *additions]}), checkpoint)
    assert values(table) == [0, 1, 2]
    pq.write_table(pa.table({"add": [None, additions[0]]}), checkpoint)
    with pytest.raises(dz.SourceError, match=r"1\.parquet"):
        values(table)


@pytest.mark.parametrize(
    ("kind", "log"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_a_table_whose_log_is_not_read_gives_one_warning_unless_its_files_are_listed(table, kind, log):
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    (table / "k=a b").rename(table / "data")
    for paths in (table, table / "data", table / "data/*.parquet"):
        with pytest.warns(dz.DzWarning, match=f"{kind} table.*3 files.*live files") as caught:
            assert values(paths) == [0, 1, 2]
        assert len(caught) == 1
    assert values([table / "data/1.parquet"]) == [1]
