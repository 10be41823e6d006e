"""What the user asked for, and the refusals that all formats share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from blockmm.errors import InputError, MissingFileError, RefusalError, quoted
from blockmm.util.dtypes import DType
from blockmm.util.units import format_shape

# Of a file's table of contents, which is parsed whole.
LONGEST_INDEX = 100_000_000
_LISTED = 20
_BOUNDS = re.compile(r"_(bnds|bounds)$")  # of a coordinate, in the CF conventions
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Request:
    """The options of `open_matrix`."""

    key: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    offset: int = 0
    order: str = "C"
    # For one who only looks: it is told a container's arrays, and a long text is not read to its end.
    listing: dict[str, tuple[int, ...]] | None = field(default=None, compare=False)

    def choose(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """Which of a container's arrays is meant: the named one, or else its only candidate."""
        if self.listing is not None:
            self.listing.update(shapes)
        if self.key is not None and self.key in shapes:
            return self.key
        if not shapes:
            raise InputError(f"{name} holds no numeric array")
        # MATLAB stores every scalar as 1 × 1.
        candidates = [key for key, shape in shapes.items() if len(shape) >= 2 and {*shape} != {1}] or [
            *shapes
        ]
        if (
            self.key is None
            and len(candidates) == 1
            and (len(shapes) == 1 or not _BOUNDS.search(candidates[0]))
        ):
            return candidates[0]
        raise self.undecided(name, shapes)

    def undecided(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> InputError:
        keys = sorted(shapes, key=lambda key: len(shapes[key]) < 2)
        listed = [f"{quoted(key)} ({format_shape(shapes[key]) or 'scalar'})" for key in keys[:_LISTED]]
        if len(keys) > _LISTED:
            listed.append(f"and {len(keys) - _LISTED:,} more")
        cause = "holds several arrays" if self.key is None else f"has no numeric array {quoted(self.key)}"
        return InputError(f"{name} {cause}; pick one with 'path:name' or key=, from {', '.join(listed)}")

    def require_no_key(self, name: str) -> None:
        if self.key is not None:
            raise InputError(
                f"{name} is a single array, with no {quoted(self.key)} in it: leave the name out"
            )

    def type_of(self, stored: DType) -> DType:
        """`stored`, unless that is plain bytes, as NumPy saves bfloat16, and the user names their type."""
        if self.dtype is not None and stored.name == f"void{8 * self.dtype.itemsize}" and not stored.names:
            return self.dtype
        return stored


def member_name(container: str, key: str) -> str:
    return f"{quoted(key)} in {container}"


def sparse_refusal(name: str) -> InputError:
    return InputError(
        f"{name} is a sparse matrix, and only dense ones are multiplied: use scipy.sparse or torch.sparse, "
        "or make it dense a stretch of rows at a time and save those as .npy shards"
    )


def require_short_index(name: str, length: int, limit: int = LONGEST_INDEX) -> None:
    if length > limit:
        raise InputError(f"{name} claims a header of {length:,} bytes; the limit is {limit:,}")


@contextmanager
def opening_errors(name: str, remedy: str = "check that it is complete and undamaged") -> Iterator[None]:
    """Report whatever the system or a format's library raises as a refusal: no work has begun."""
    try:
        yield
    except RefusalError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{name} does not exist") from error
    except PermissionError as error:
        raise InputError(f"cannot open {name}: permission denied; check who may read it") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"cannot open {name}: {quoted(cause[:_LONGEST_CAUSE])}; {remedy}") from error
