from types import SimpleNamespace as ImageSize  # noqa: F401
