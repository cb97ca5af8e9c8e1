"""The vacua of J, their certificates, scale detectors and points at infinity."""

import lazy_loader

# The names in __init__.pyi are imported on first use, as a fit needs only `variogram`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
