"""Places for a result to be stored in, and a look at what is left there."""

import uuid
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest


class Place(NamedTuple):
    """An empty folder or bucket."""

    url: str

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def files(self):
        """Return the path of every file in it, relative to it."""
        filesystem, root = fsspec.url_to_fs(self.url)
        return sorted(path.removeprefix(f"{root}/") for path in filesystem.find(root))

    def entries(self):
        """Return the names directly within it."""
        if "://" not in self.url:
            return sorted(path.name for path in Path(self.url).iterdir())
        return sorted({key.partition("/")[0] for key in self.files()})

    def write(self, key, content=b"mine"):
        with fsspec.open(self / key, "wb") as file:
            file.write(content)


@pytest.fixture
def bucket():
    """A bucket in memory, which takes the same code as S3 and is far quicker."""
    place = Place(f"memory://{uuid.uuid4().hex}")
    yield place
    if place.files():
        fsspec.filesystem("memory").rm(place.url, recursive=True)


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    """Each kind of result store."""
    if request.param == "bucket":
        return request.getfixturevalue("bucket")
    (tmp_path / "results").mkdir()
    return Place(str(tmp_path / "results"))
