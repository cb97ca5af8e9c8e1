"""Radial profiles, components that apply a profile under a metric, and their sum, the kernel."""

from vacua.backends.terms import Term
from vacua.kernels.components import Component
from vacua.kernels.kernel import Kernel
from vacua.kernels.profiles import Gaussian, GaussianMixture, Profile, RationalQuadratic, Sobolev
from vacua.kernels.warps import Warp

__all__ = [
    "Component",
    "Gaussian",
    "GaussianMixture",
    "Kernel",
    "Profile",
    "RationalQuadratic",
    "Sobolev",
    "Term",
    "Warp",
]
