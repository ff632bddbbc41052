import uuid

import pytest

from dz.storage import Location


@pytest.fixture(params=["disk", "bucket", "memory"])
def folder(request, tmp_path):
    """An empty folder on each kind of filesystem that can be written."""
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        return Location.of(bucket / "folder", bucket.options)
    return Location.of(tmp_path / "folder" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/folder")
