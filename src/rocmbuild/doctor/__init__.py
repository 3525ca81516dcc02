"""Check whether the host can build a stack, and whether it can serve the result."""

from rocmbuild.doctor.building import build_checks
from rocmbuild.doctor.serving import serve_checks

__all__ = ["build_checks", "serve_checks"]
