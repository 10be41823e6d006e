"""Describe the multiplication of a lazy product, such as a kernel matrix, by another matrix.

A plain lazy product is *reassociated*: its own operands take its place in a chain. Any other is *fused* with
a thin matrix, the *weights*, which means that each strip of it is multiplied by them as soon as it is
computed. `chain.py` stores a lazy product that would otherwise be computed many times over.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

from blockmm.algorithms.one_matrix import fused_product
from blockmm.forms.contraction import ContractionForm
from blockmm.forms.dense import DenseForm
from blockmm.lazy.factored import Factored, factored
from blockmm.lazy.source import ProductSource
from blockmm.matrix.labels import Sides
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Source
from blockmm.options import Options
from blockmm.product import Product
from blockmm.util.geometry import ResultShape

# With more columns of weights, their own product is much of the work. It then deserves the kernels, the
# precisions and the tiles of a product of stored matrices.
MAX_THIN_WIDTH = 256


def is_lazy_product(operand: object) -> bool:
    """Tell whether an operand is a matrix that has to multiply others whenever it is read."""
    return isinstance(operand, Matrix) and _contains_product(operand.view)


def _contains_product(source: Source) -> bool:
    return isinstance(source, ProductSource) or any(map(_contains_product, source.children))


def reassociated(factors: Iterable[Matrix]) -> Iterator[Matrix]:
    """Yield the factors of a chain, with each plain lazy product replaced by its operands."""
    for factor in factors:
        parts = None if factor.is_vector else factored(factor)
        if parts and parts.is_plain:
            yield from reassociated([parts.a, parts.b])
        else:
            yield factor


def can_be_fused(unfused: Product) -> bool:
    """Tell whether a product has any terms, and sums that every device can take within an epilogue."""
    return unfused.form.sums.dtype.kind == "f" and all(unfused.region)


@dataclass(frozen=True, kw_only=True)
class Contraction(Product):
    """A lazy product that is fused with weights, so that the result has another shape than the sums."""

    result_shape: ResultShape
    result_labels: Sides

    @classmethod
    def replacing(cls, unfused: Product, parts: Factored, is_right: bool, options: Options) -> "Contraction":
        """Return the product that gives the dense result of `unfused` without reading its lazy operand.

        `parts` are those of the left operand or, if the lazy one `is_right`, of the right one's transpose.
        """
        dense = unfused.form
        assert isinstance(dense, DenseForm)
        weights = unfused.a.T if is_right else unfused.b
        fused = fused_product(
            parts,
            dense.destination,
            options,
            lambda sums, _: ContractionForm.of(sums, dense, weights, is_transposed=is_right),
            dense.sums.dtype,
        )
        members = {field.name: getattr(fused, field.name) for field in fields(Product)}
        return cls(**members, result_shape=unfused.shape, result_labels=unfused.labels)

    @property
    def shape(self) -> ResultShape:
        return self.result_shape

    @property
    def labels(self) -> Sides:
        return self.result_labels
