"""What a run may meet among its numbers, and must tell the user of."""

from enum import StrEnum


class Anomaly(StrEnum):
    """Each is also the name of a count in a run's timeline, in which it comes back from any worker."""

    SKIPPED_NAN = "skipped_nan"  # A selection left out an entry for being NaN.
    NOT_FINITE = "not_finite"  # The result holds Inf or NaN, from an overflow or from an operand.
    MAP_NOT_FINITE = "map_not_finite"  # A lazy product's map has given Inf or NaN, and not on purpose.
    NOT_FINITE_WHEN_SCALED = "not_finite_when_scaled"  # Alpha or the addend has made finite sums Inf or NaN.
    TINY_SUMS = "tiny_sums"  # Operands or their products lie below the range of the sums' type.
    VANISHED = "vanished"  # A number became 0 when it was scaled or converted.
