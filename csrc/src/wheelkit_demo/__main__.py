import platform
import sys

from wheelkit_demo import NoGpuError, gpu, saxpy

try:
    found = gpu()
except NoGpuError as error:
    sys.exit(f"wheelkit_demo on {platform.machine()}: {error}")
print(f"{found.name} (sm_{found.sm}) on {platform.machine()}, driver for CUDA {found.driver_cuda}")
print(f"2 * [1, 2, 3] + [10, 20, 30] = {saxpy(2, [1, 2, 3], [10, 20, 30])}")
