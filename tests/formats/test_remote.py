import sys

import fsspec
import pytest

from blockmm.errors import InputError, MissingPackageError
from blockmm.util import remote


def test_urls_are_told_from_paths():
    assert all(map(remote.is_url, ["s3://bucket/a.zarr", "GS://bucket"]))
    assert not any(map(remote.is_url, ["a.zarr", "C://data", "file.h5:/group/x", "./s3://x", None]))


@pytest.mark.parametrize("method", ["PUT", "GET", "HEAD"])
def test_a_request_that_fails_once_is_repeated(s3, method):
    files, path = remote.filesystem(f"{s3.url}/key")
    s3.fail_once(method)
    files.pipe_file(path, b"content")
    assert files.size(path) == 7
    assert files.cat_file(path) == b"content"
    assert s3.failures == 1


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "s3" not in fsspec.registry
    with pytest.raises(MissingPackageError, match=r"pip install 'blockmm\[s3\]'"):
        remote.filesystem("s3://bucket/a.zarr")


def test_an_unknown_scheme_is_refused():
    with pytest.raises(InputError, match="unknown scheme"):
        remote.filesystem("nonesuch://bucket/a.zarr")
