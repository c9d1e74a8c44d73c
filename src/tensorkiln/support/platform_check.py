"""Raises ImportError on a system that tensorkiln does not run on, before any other module can fail obscurely."""

import platform
import sys

_SYSTEM_NAMES = {"darwin": "macOS", "win32": "Windows"}

if sys.platform != "linux":
    raise ImportError(
        f"tensorkiln runs only on Linux, and this is {_SYSTEM_NAMES.get(sys.platform, sys.platform)}; "
        "use a Linux container, a virtual machine or WSL"
    )
if platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 1 << 32:
    raise ImportError(
        "tensorkiln needs a 64-bit Python on x86-64 or AArch64, "
        f"and this is a {sys.maxsize.bit_length() + 1}-bit one on {platform.machine()}"
    )
