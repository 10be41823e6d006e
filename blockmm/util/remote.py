"""Recognise URLs, and open the object stores that they name.

Credentials and endpoints come from the environment.
"""

import re
from typing import Any

from blockmm.errors import InputError, MissingPackageError, quoted

# A scheme has two letters or more, so that a Windows drive is not one.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://(.*)", re.DOTALL)
_PACKAGE_FOR_SCHEME = {
    "s3": "'blockmm[s3]'",
    "s3a": "'blockmm[s3]'",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "http": "'fsspec[http]'",
    "https": "'fsspec[http]'",
}

# A long object is read or written this much at a time, which is the least that S3 takes as part of an upload.
STREAM_BLOCK_BYTES = 5 << 20


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.fullmatch(text) is not None


def without_file_scheme(text: str) -> str:
    """Turn a file:// URL into a local path, and return any other text unchanged."""
    if not text.lower().startswith("file://"):
        return text
    from urllib.request import url2pathname

    return url2pathname(text[len("file://") :].removeprefix("localhost"))


def filesystem(url: str) -> tuple[Any, str]:
    """Return a synchronous fsspec file system that caches no listings, and the URL's path within it."""
    import fsspec

    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"pip install {_PACKAGE_FOR_SCHEME[scheme]}" if scheme in _PACKAGE_FOR_SCHEME else str(error)
        raise MissingPackageError(f"{quoted(url)} needs a package for {scheme}:// URLs: {remedy}") from error
    except ValueError as error:
        raise InputError(f"{quoted(url)} has an unknown scheme: use one such as s3:// or gs://") from error
    files, path = fsspec.url_to_fs(f"{scheme}://{rest}", use_listings_cache=False)
    return files, path.rstrip("/")
