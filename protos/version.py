"""The package's version. The build reads it from here, and workers compare it before they link."""

__version__ = "0.2.0"
