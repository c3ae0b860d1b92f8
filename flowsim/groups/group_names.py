"""Parse group names such as "S3", "z_5", "SL(2,3)" and "C2^2 x S3"."""

import re
import unicodedata
from collections.abc import Callable
from functools import reduce
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from flowsim.groups import families
from flowsim.groups.catalogue import build_small_group
from flowsim.groups.labels import label_family_elements, label_product_elements
from flowsim.groups.limits import check_order

_NUMBER_PATTERN = r"0*([1-9]\d{0,99})"


class Family(NamedTuple):
    """A family of groups. Each function takes the family's positive integer parameters."""

    pattern: str  # a regular expression in lower case, with # for each parameter
    format_name: Callable[..., str]
    compute_log_order: Callable[..., float]
    build_table: Callable[..., np.ndarray]


class Factor(NamedTuple):
    """A group of a family, raised to a direct power."""

    family: Family
    parameters: tuple[int, ...]
    power: int


def _compute_linear_log_order(p: int, factor: float = 1) -> float:
    """Return ln(`factor` · |SL(2,`p`)|). It is positive for p = 1, which is rejected later."""
    return log(max(p**3 - p, 2)) + log(max(factor, 0.5 if p > 2 else 1))


_PARAMETER = r"\(?#\)?"  # the 3 of S3 or Sym(3)
_FIELD = r"\(?2[,(]?f?" + _PARAMETER  # the (2,3) of SL(2,3)
CYCLIC = Family("(?:c|z|z/|cyc|cyclic)" + _PARAMETER, "C{}".format, log, families.build_cyclic)
FROBENIUS = Family("(?:f|frob|frobenius)" + _PARAMETER, "F{}".format, log, families.build_frobenius)
SEMIDIRECT = Family(
    r"[cz]#(?:[:⋊]|\\rtimes)[cz]#",
    "C{}:C{}".format,
    lambda m, q: log(m * q),
    families.build_semidirect,
)
HEISENBERG = Family(
    "(?:he|heis|heisenberg)" + _PARAMETER,
    lambda n: f"Heis{n**3}",
    lambda n: 3 * log(n),
    families.build_heisenberg,
)
FAMILIES = [
    CYCLIC,
    FROBENIUS,
    SEMIDIRECT,
    HEISENBERG,
    Family(
        "(?:d|dih|dihedral)" + _PARAMETER,
        "D{}".format,
        lambda n: log(2 * n),
        families.build_dihedral,
    ),
    Family(
        "(?:s|sym|symmetric)" + _PARAMETER,
        "S{}".format,
        lambda n: lgamma(n + 1),
        families.build_symmetric,
    ),
    Family(
        "(?:a|alt|alternating)" + _PARAMETER,
        "A{}".format,
        lambda n: lgamma(max(n, 2) + 1) - log(2),
        families.build_alternating,
    ),
    Family("(?:q|quaternion)" + _PARAMETER, "Q{}".format, log, families.build_quaternion),
    Family(
        "(?:dic|dicyclic)" + _PARAMETER,
        "Dic{}".format,
        lambda n: log(4 * n),
        families.build_dicyclic,
    ),
    Family(
        "(?:sd|qd|semidihedral|quasidihedral)" + _PARAMETER,
        "SD{}".format,
        log,
        families.build_semidihedral,
    ),
    Family(
        "sl" + _FIELD,
        "SL(2,{})".format,
        _compute_linear_log_order,
        families.build_special_linear,
    ),
    Family(
        "gl" + _FIELD,
        "GL(2,{})".format,
        lambda p: _compute_linear_log_order(p, p - 1),
        families.build_general_linear,
    ),
    Family(
        "psl" + _FIELD,
        "PSL(2,{})".format,
        lambda p: _compute_linear_log_order(p, 0.5),
        families.build_projective_linear,
    ),
    Family(
        r"smallgroup\(\[?#,#\]?\);?",
        "SmallGroup({},{})".format,
        lambda n, _: log(n),
        build_small_group,
    ),
]


def parse_group_name(text: str) -> tuple[Factor, ...] | None:
    """Return the factors of the direct product that `text` names, or None if it names no group."""
    text = unicodedata.normalize("NFKC", re.sub("([⁰¹²³⁴-⁹]+)", r"^\1", text)).lower()
    text = re.sub(r"\\mathbb|\\mathrm|[\s_{}$]|(?<=[a-z])-(?=\d)", "", text)
    factors = []
    for word in re.split(r"\\times|[x×*⊕]", text):
        if (factor := _parse_factor(word)) is None:
            return None
        factors.append(factor)
    return tuple(factors)


def _parse_factor(word: str) -> Factor | None:
    base = word
    power = 1
    if match := re.fullmatch(rf"(.+)\^{_NUMBER_PATTERN}", word):
        base = match[1]
        power = int(match[2])
    base = re.sub(r"^\((.+)\)$", r"\1", base)
    base = re.sub(r"^(z/\d+)z$", r"\1", base)
    if re.fullmatch("[vk]4|klein4?", base):
        return Factor(CYCLIC, (2,), 2 * power)
    for family in FAMILIES:
        if match := re.fullmatch(family.pattern.replace("#", _NUMBER_PATTERN), base):
            n, *other_parameters = map(int, match.groups())
            # Heis27 gives the order; Heis(3) and Heis3 give the modulus.
            if family is HEISENBERG and "(" not in base and round(n ** (1 / 3)) ** 3 == n:
                n = round(n ** (1 / 3))
            # Cp:Cq stands for the faithful action where there is one.
            if (
                family is SEMIDIRECT
                and n < 10**9
                and families.is_prime(n)
                and n % other_parameters[0] == 1
            ):
                return Factor(FROBENIUS, (n * other_parameters[0],), power)
            return Factor(family, (n, *other_parameters), power)
    return None


def build_named_table(factors: tuple[Factor, ...]) -> tuple[str, np.ndarray, list[str]]:
    """Return the canonical name, the table and the element labels of the product of `factors`."""
    short_name = "x".join(
        family.format_name(*parameters) + (f"^{power}" if power > 1 else "")
        for family, parameters, power in factors
    )
    log_order = sum(
        power * family.compute_log_order(*parameters) for family, parameters, power in factors
    )
    check_order(short_name, log_order)
    names = []
    tables = []
    labels = []
    for family, parameters, power in factors:
        if family.compute_log_order(*parameters) > log(1.5):  # trivial factors change nothing
            names += [family.format_name(*parameters)] * power
            tables += [family.build_table(*parameters)] * power
            labels += [label_family_elements(family.build_table, parameters[0], tables[-1])] * power
    return (
        "x".join(names),
        reduce(families.build_direct_product, tables),
        label_product_elements(labels),
    )
