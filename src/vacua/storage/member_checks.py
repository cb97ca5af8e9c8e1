"""The consistency of a loaded member. Each function raises ValueError for a violation."""

from types import SimpleNamespace

import numpy as np

from vacua.backends import Points
from vacua.ensemble.member import Member
from vacua.kernels import Component, Kernel, Profile, Warp
from vacua.kernels.tabulated import Tabulated
from vacua.solvers.expansion import LocalExpansions
from vacua.storage.array_specs import Sizes, check_fields, declare_floats, declare_indices


def build_warp(columns: np.ndarray, knots: np.ndarray, values: np.ndarray) -> Warp:
    """Return a warp. Its tables are checked first, because `Warp` casts them to float."""
    check_fields(
        SimpleNamespace(knots=knots, values=values),
        {},
        knots=declare_floats("warped inputs", "knots", allows_infinity=True),
        values=declare_floats("warped inputs", "knots"),
    )
    return Warp(columns, knots, values)


def check_member(member: Member, sizes: Sizes) -> None:
    """Check `member`, given the `sizes` of the ensemble's checked dataset."""
    row_count, target_count = member.dataset.y.shape
    sizes = sizes | {"rows": row_count, "targets": target_count}
    _check_kernel(member.kernel, sizes)
    if member.expansion.centers is None:
        center_spec = {"center_indices": declare_indices("centers", stop="rows")}
    else:
        center_spec = {"centers": declare_floats("centers", "inputs")}
    check_fields(member.expansion, sizes, **center_spec, alpha=declare_floats("centers", "targets"))
    if member.expansion.local:
        feature_count = Points.allocate_zeros(member.kernel.components, 0, float).rows.shape[1]
        _check_local_expansions(member.expansion.local, sizes | {"kernel features": feature_count})
    if member.linearization:
        check_fields(
            member.linearization,
            sizes,
            targets=declare_floats("rows", "targets"),
            weights=declare_floats("rows"),
            intercept=declare_floats("targets"),
        )


def check_profile(profile: Profile) -> None:
    """Check the tables of a tabulated `profile`, whose constructor has checked their shape."""
    if isinstance(profile, Tabulated):
        table = declare_floats("pieces", "nodes")
        check_fields(profile, {}, values=table, derivatives=table)


def _check_kernel(kernel: Kernel, sizes: Sizes) -> None:
    for component in kernel.components:
        _check_component(component, sizes)
    if kernel.trend:
        coefficients = declare_floats("trend inputs", "targets")
        check_fields(
            kernel.trend,
            sizes,
            columns=declare_indices("trend inputs", stop="inputs"),
            bounds=declare_floats("trend inputs", 2),
            slopes=coefficients,
            curvatures=coefficients,
            drift_variances=coefficients,
            slope_variances=coefficients,
        )


def _check_component(component: Component, sizes: Sizes) -> None:
    check_profile(component.term.profile)
    check_fields(
        component,
        sizes,
        scales=declare_floats("inputs"),
        U=declare_floats("rank", "inputs"),
        coded=declare_indices("coded inputs", stop="inputs"),
    )
    if component.warp:
        check_fields(component.warp, sizes, columns=declare_indices("warped inputs", stop="inputs"))
    if component.lookup:
        check_fields(
            component.lookup,
            sizes,
            columns=declare_indices("embedded inputs", stop="inputs"),
            source_columns=declare_indices("embedded inputs", stop="inputs"),
            tables=declare_floats("embedded inputs", "codes"),
        )


def _check_local_expansions(local: LocalExpansions, sizes: Sizes) -> None:
    term_count = len(local.center_indices)
    check_fields(
        local,
        sizes,
        anchors=declare_floats("clusters", "kernel features"),
        center_indices=declare_indices(term_count, stop="rows"),
        alpha=declare_floats(term_count, "targets"),
        cluster_offsets=declare_indices(len(local.anchors) + 1, stop=term_count + 1),
    )
    offsets = local.cluster_offsets
    if offsets[0] != 0 or offsets[-1] != term_count or (np.diff(offsets) < 0).any():
        raise ValueError(f"LocalExpansions.cluster_offsets does not rise from 0 to {term_count}")
