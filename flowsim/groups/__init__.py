"""Finite groups: named families, table files, and the isotypic projectors of their classes."""

from flowsim.groups.finite_group import Group
from flowsim.groups.limits import MAX_ORDER
from flowsim.groups.resolve import GroupSpec, group

__all__ = ["MAX_ORDER", "Group", "GroupSpec", "group"]
