"""Import amdsmi just before torch. rocmbuild's amdsmi wheel installs this as rocmbuild_amdsmi.

torch loads librocm_smi64 for the whole process. A libamd_smi that is loaded after it calls that
library's functions in place of its own, and finds no GPU (ROCm/rocm-systems#7643).
"""

import contextlib
import sys


class _BeforeTorch:
    def find_spec(self, name, path=None, target=None):
        if name == "torch":
            with contextlib.suppress(Exception):  # vLLM reports a binding that doesn't work.
                import amdsmi  # noqa: F401


sys.meta_path.insert(0, _BeforeTorch())
