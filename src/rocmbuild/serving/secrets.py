"""Pass tokens and keys in environment variables, and mask them in anything shown or stored."""

import re
from collections.abc import Mapping

from rocmbuild.credentials import redact

STARS = "****"


def is_secret(variable: str) -> bool:
    """Return whether a variable is a secret. HF_HUB_DISABLE_IMPLICIT_TOKEN is only a switch."""
    name = variable.upper()
    return bool(re.search(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$", name)) and "DISABLE" not in name


def scrub(text: str, env: Mapping[str, str]) -> str:
    """Return `text` with the secrets in `env` masked."""
    for name, value in env.items():
        if is_secret(name) and value.strip():
            text = text.replace(value.strip(), STARS)
    return redact(text)
