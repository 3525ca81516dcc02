"""A stand-in for AMD's `rocm` package: an sdist whose requirements depend on a variable."""

import json
import os
from pathlib import Path

from setuptools import setup

about = json.loads(Path("rocm_sdk/about.json").read_text())
version, devices = about["version"], about["devices"]
# AMD's guesses from the machine when the variable is unset. This guess is always wrong.
family = os.environ.get("ROCM_SDK_TARGET_FAMILY", "gfx906")
setup(
    name="rocm",
    version=version,
    packages=["rocm_sdk"],
    package_data={"rocm_sdk": ["about.json"]},
    entry_points={"console_scripts": ["rocm-sdk = rocm_sdk:main"]},
    install_requires=[f"rocm-sdk-core=={version}"],
    extras_require={
        "libraries": [f"rocm-sdk-libraries{'' if devices else f'-{family}'}=={version}"],
        "devel": [f"rocm-sdk-devel=={version}"],
        **{f"device-{arch}": [f"rocm-sdk-device-{arch}=={version}"] for arch in devices},
    },
)
