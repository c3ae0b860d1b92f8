"""The multiplication tables of the named families. Each docstring gives the order of elements."""

import math

import numpy as np

from flowsim.groups.permutations import build_permutation_table
from flowsim.support.errors import InputError


def build_cyclic(n: int) -> np.ndarray:
    """Return the table of the residues 0, …, `n` − 1 under addition."""
    return _build_metacyclic(n, 1, exponent=1)


def build_dihedral(n: int) -> np.ndarray:
    """Return the table of order 2 · `n`: the rotations rᵃ, then the reflections rᵃs."""
    return _build_metacyclic(n, 2, exponent=-1)


def build_dicyclic(n: int) -> np.ndarray:
    """Return the table of order 4 · `n`: rᵃ, then rᵃs, where r has order 2n and s² = rⁿ."""
    return _build_metacyclic(2 * n, 2, exponent=-1, carry=n)


def build_quaternion(order: int) -> np.ndarray:
    """Return the table of the dicyclic group of `order`. For Q8: 1, i, −1, −i, j, k, −j, −k."""
    if order % 4 or order < 8:
        raise InputError(f"there is no group Q{order}; use an order 8, 12, 16, …, as in Q8")
    return build_dicyclic(order // 4)


def build_frobenius(order: int) -> np.ndarray:
    """Return the table of Cp ⋊ Cq with `order` pq, for a prime p and q > 1 dividing p − 1.

    rᵃsᵇ is element a + p·b.
    """
    p = max((k for k in range(2, order + 1) if order % k == 0 and is_prime(k)), default=1)
    q = order // p
    if q == 1 or (p - 1) % q:
        raise InputError(
            f"there is no group F{order}; the number is the order p·q, for a prime p and "
            "q > 1 dividing p − 1, as in F20 or F21"
        )
    exponent = next(t for t in range(2, p) if len({pow(t, k, p) for k in range(p)}) == q)
    return _build_metacyclic(p, q, exponent)


def build_semidihedral(order: int) -> np.ndarray:
    """Return the table of rᵃ, then rᵃs, where r has order 2k = `order` / 2 and srs = r^(k − 1)."""
    if order < 16 or order.bit_count() > 1:
        raise InputError(f"there is no group SD{order}; use an order 16, 32, 64, …, as in SD16")
    return _build_metacyclic(order // 2, 2, exponent=order // 4 - 1)


def build_semidirect(m: int, q: int) -> np.ndarray:
    """Return the table of Cm ⋊ Cq, if `m` and `q` allow exactly one nontrivial action.

    rᵃsᵇ is element a + m·b. Exponents that generate the same units mod m differ only in the choice
    of s.
    """
    exponents = [t for t in range(2, m) if pow(t, q, m) == 1]
    actions = {frozenset(pow(t, k, m) for k in range(q)) for t in exponents}
    if not actions:
        raise InputError(f"C{q} can only act trivially on C{m}; write C{m}xC{q}")
    if len(actions) > 1:
        raise InputError(
            f"C{m}:C{q} is ambiguous, since C{q} can act on C{m} in {len(actions)} ways; give "
            f"SmallGroup({m * q},k), a name such as Dn, Dicn or SD16, generators or a table"
        )
    return _build_metacyclic(m, q, exponents[0])


def _build_metacyclic(m: int, q: int, exponent: int, carry: int = 0) -> np.ndarray:
    """Return the table of ⟨r, s | rᵐ = 1, s^q = r^carry, s r s⁻¹ = r^exponent⟩.

    rᵃsᵇ is element a + m·b.
    """
    d, c = np.divmod(np.arange(m * q), m)
    table = np.empty((m * q, m * q), dtype=np.int64)
    for element in range(m * q):
        b, a = divmod(element, m)
        r_powers = (a + pow(exponent, b, m) * c + carry * (b + d >= q)) % m
        s_powers = (b + d) % q
        table[element] = r_powers + m * s_powers
    return table


def build_heisenberg(m: int) -> np.ndarray:
    """Return the table of the triples mod `m`, in lexicographic order.

    The product is (a, b, c)(x, y, z) = (a + x, b + y, c + z + ay).
    """
    x, y, z = np.indices((m, m, m)).reshape(3, -1)
    table = np.empty((m**3, m**3), dtype=np.int64)
    for element, (a, b, c) in enumerate(np.ndindex(m, m, m)):
        table[element] = np.ravel_multi_index((a + x, b + y, c + z + a * y), (m, m, m), "wrap")
    return table


def build_symmetric(n: int) -> np.ndarray:
    """Return the table of the permutations of `n` points, in lexicographic order."""
    return build_permutation_table([[1, 0, *range(2, n)], [*range(1, n), 0]])


def build_alternating(n: int) -> np.ndarray:
    """Return the table of the even permutations of `n` points, in lexicographic order."""
    three_cycles = [[1, k, *range(2, k), 0, *range(k + 1, n)] for k in range(2, n)]
    return build_permutation_table(three_cycles)


def build_special_linear(p: int) -> np.ndarray:
    """Return the table of SL(2,`p`): the matrices [[a, b], [c, d]], sorted by (c, d, a, b)."""
    return build_permutation_table(_build_linear_generators("SL", p)[:2])


def build_general_linear(p: int) -> np.ndarray:
    """Return the table of GL(2,`p`), sorted like SL(2,p)."""
    return build_permutation_table(_build_linear_generators("GL", p))


def build_projective_linear(p: int) -> np.ndarray:
    """Return the table of PSL(2,`p`): permutations of 0, …, p − 1, ∞, in lexicographic order."""
    _require_prime("PSL", p)
    shift = [*range(1, p), 0, p]  # x → x + 1
    inversion = [p, *(-pow(x, -1, p) % p for x in range(1, p)), 0]  # x → −1/x
    return build_permutation_table([shift, inversion])


def _build_linear_generators(family: str, p: int) -> list[list[int]]:
    """Return two shears and the scalings of x, as permutations of the row vectors (x, y)."""
    _require_prime(family, p)
    x, y = np.divmod(np.arange(p * p), p)
    images = [(x, x + y), (x + y, y), *((k * x, y) for k in range(2, p))]
    return [(a % p * p + b % p).tolist() for a, b in images]


def _require_prime(family: str, p: int) -> None:
    if not is_prime(p):
        raise InputError(
            f"{family}(2,{p}) needs a prime; for other fields give generators or a table"
        )


def build_direct_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the table of the pairs from the tables `left` and `right`, in lexicographic order."""
    order = len(left) * len(right)
    return (len(right) * left[:, None, :, None] + right[None, :, None, :]).reshape(order, order)


def is_prime(n: int) -> bool:
    """Test `n` by trial division, since importing SymPy costs more than building the group."""
    return n > 1 and all(n % k for k in range(2, math.isqrt(n) + 1))
