"""A finite group together with its classes of irreducible representations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from flowsim.groups.characters import (
    compute_dimensions_and_ranks,
    compute_frobenius_schur,
    compute_real_characters,
    fill_basis,
)
from flowsim.groups.class_names import name_classes
from flowsim.groups.describe import describe_group, summarise_group
from flowsim.groups.irreps import compute_irreducible
from flowsim.groups.limits import MAX_PROJECTOR_BYTES
from flowsim.groups.structure import find_identity, find_inverses
from flowsim.support.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """A group of order n. Get one from `flowsim.group`.

    A class is a nontrivial irreducible representation together with its complex conjugate. Named
    groups are shared between callers, so the arrays that a group keeps are read-only.

    Attributes:
        name: The canonical name, the name of the table file, or "table".
        table: (n, n) int64, 0-based; `table[a, b]` is ab.
        class_names: One name per class. This order of classes holds everywhere.
        characters: (classes, n); χ, or χ plus its conjugate for a complex pair.
        elements: One label per element, such as "(1,2)", "r²s" or the name in a table file.
    """

    name: str
    table: np.ndarray
    class_names: list[str]
    characters: np.ndarray
    elements: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "elements", self.elements or list(map(str, range(self.order))))
        _make_read_only(self.table)
        _make_read_only(self.characters)

    @classmethod
    def from_table(cls, name: str, table: np.ndarray, elements: Sequence[str] = ()) -> Self:
        """Build the group `name` from a validated int64 `table` (n, n) and its n `elements`."""
        return cls(
            name, table, *name_classes(table, compute_real_characters(table)), list(elements)
        )

    @classmethod
    def from_characters(
        cls,
        name: str,
        table: np.ndarray,
        class_names: Sequence[str],
        characters: np.ndarray,
        elements: Sequence[str] = (),
    ) -> Self:
        """Rebuild the stored group `name`, keeping the order of its `class_names`.

        `table` is (n, n), `characters` is (classes, n), and `elements` has n labels or none.
        """
        names = [str(class_name) for class_name in class_names]
        table = np.array(table, dtype=np.int64)
        characters = np.array(characters, dtype=np.float64)
        if characters.shape != (len(names), len(table)) or table.shape != (len(table),) * 2:
            raise InputError(
                f"group {name} has a table of shape {table.shape}, {len(names)} class names and "
                f"characters of shape {characters.shape}; they must be (n, n), k and (k, n)"
            )
        return cls(name, table, names, characters, list(map(str, elements)))

    @property
    def order(self) -> int:
        """n, the number of elements."""
        return len(self.table)

    @cached_property
    def identity(self) -> int:
        """The index of the identity, which need not be 0."""
        return find_identity(self.table)

    @cached_property
    def inverses(self) -> np.ndarray:
        """(n,): the inverse of each element."""
        return _make_read_only(find_inverses(self.table))

    @cached_property
    def dimensions(self) -> np.ndarray:
        """(classes,): the dimension d of the irreducible representation."""
        return _make_read_only(compute_dimensions_and_ranks(self.table, self.characters)[0])

    @cached_property
    def ranks(self) -> np.ndarray:
        """(classes,): the rank of the projector, d², or 2d² for a complex pair. Sums to n − 1."""
        return _make_read_only(compute_dimensions_and_ranks(self.table, self.characters)[1])

    @cached_property
    def frobenius_schur(self) -> np.ndarray:
        """(classes,): 1 for a real class, 0 for a complex pair, −1 for a quaternionic class."""
        return _make_read_only(compute_frobenius_schur(self.table, self.characters))

    @property
    def kernels(self) -> np.ndarray:
        """(classes, n): whether χ(x) = χ(e)."""
        # Outside the kernel χ(e) − χ(x) is at least 2 − 2cos(2π/n), which exceeds 1/n².
        return self.characters > self.characters[:, [self.identity]] - 1 / self.order**2

    @cached_property
    def faithful(self) -> np.ndarray:
        """(classes,): whether the kernel is trivial."""
        return _make_read_only(self.kernels.sum(axis=1) == 1)

    @cached_property
    def basis(self) -> np.ndarray:
        """(n − 1, n): orthonormal rows, of which `ranks[k]` consecutive ones span class k."""
        basis = np.empty((self.order - 1, self.order))
        blocks = np.split(basis, np.cumsum(self.ranks)[:-1])
        for rows, idempotent in zip(blocks, self._compute_idempotents(), strict=True):
            fill_basis(rows, idempotent, self.table, self.inverses)
        return _make_read_only(basis)

    @cached_property
    def irreps(self) -> list[np.ndarray]:
        """For each class, one unitary irreducible (n, d, d). It is real if the class is."""
        blocks = np.split(self.basis, np.cumsum(self.ranks)[:-1])
        return [
            _make_read_only(compute_irreducible(self.table, self.inverses, rows, d, indicator == 1))
            for rows, d, indicator in zip(
                blocks, self.dimensions, self.frobenius_schur, strict=True
            )
        ]

    @property
    def projectors(self) -> np.ndarray:
        """(classes, n, n): Π[x, y] = d/n · χ(x y⁻¹). Built on every access; `basis` is smaller."""
        if (size := self.characters.nbytes * self.order) > MAX_PROJECTOR_BYTES:
            raise InputError(
                f"the dense projectors of {self.name} need {size / 1e9:,.1f} GB; "
                "use the group's basis and ranks instead"
            )
        return self._compute_idempotents().take(self.table[:, self.inverses], axis=1)

    def describe(self) -> str:
        """Return the classes and the character table, as `flowsim group` prints them."""
        return describe_group(self)

    def summary(self) -> dict[str, Any]:
        """Return the JSON values that `flowsim group --json` prints."""
        return summarise_group(self)

    def _compute_idempotents(self) -> np.ndarray:
        return self.characters * (self.dimensions[:, None] / self.order)

    def __repr__(self) -> str:
        return f"Group({self.name!r}, order={self.order}, classes={len(self.class_names)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Omits the cached arrays, and makes the copy read-only again.
        return type(self), (self.name, self.table, self.class_names, self.characters, self.elements)


def _make_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
