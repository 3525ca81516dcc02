"""Which platform vLLM picks, and whether amdsmi and torch see the same GPUs."""

import subprocess
import sys


def probe() -> dict[str, object]:
    # amdsmi loses its GPUs only when torch is loaded first, as in vLLM. So it is first asked alone.
    before = int(subprocess.check_output([sys.executable, __file__]).split()[-1])
    import torch
    from vllm.platforms import current_platform

    devices = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    platform = type(current_platform)
    return {
        "platform": platform.__name__,
        "vllm_arch": getattr(sys.modules[platform.__module__], "_GCN_ARCH", "").partition(":")[0],
        "amdsmi_before_torch": before,
        "amdsmi_after_torch": _amdsmi_count(),
        "archs": [device.gcnArchName.partition(":")[0] for device in devices],
        "names": [device.name for device in devices],
    }


def _amdsmi_count() -> int:
    import amdsmi

    amdsmi.amdsmi_init()
    try:
        return len(amdsmi.amdsmi_get_processor_handles())
    finally:
        amdsmi.amdsmi_shut_down()


if __name__ == "__main__":
    print(_amdsmi_count())
