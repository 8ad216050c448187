"""The versions of NVIDIA's packages that torch pins. They are listed here so that offline runs know them too."""

from typing import NamedTuple

from packaging.version import Version

# For each CUDA major from 12.8 on, the first torch that pins each package. Later torches pin later versions.
PINS = {
    "2.8.0": """
        nvidia-cublas-cu12==12.8.4.1 nvidia-cuda-cupti-cu12==12.8.90 nvidia-cuda-nvrtc-cu12==12.8.93
        nvidia-cuda-runtime-cu12==12.8.90 nvidia-cudnn-cu12==9.10.2.21 nvidia-cufft-cu12==11.3.3.83
        nvidia-cufile-cu12==1.13.1.3 nvidia-curand-cu12==10.3.9.90 nvidia-cusolver-cu12==11.7.3.90
        nvidia-cusparse-cu12==12.5.8.93 nvidia-cusparselt-cu12==0.7.1 nvidia-nccl-cu12==2.27.3
        nvidia-nvjitlink-cu12==12.8.93 nvidia-nvtx-cu12==12.8.90""",
    "2.9.0": "nvidia-nvshmem-cu12==3.3.20",
    "2.11.0": """
        nvidia-cublas==13.1.0.3 nvidia-cuda-cupti==13.0.85 nvidia-cuda-nvrtc==13.0.88
        nvidia-cuda-runtime==13.0.96 nvidia-cudnn-cu13==9.19.0.56 nvidia-cufft==12.0.0.61
        nvidia-cufile==1.15.1.6 nvidia-curand==10.4.0.35 nvidia-cusolver==12.0.4.66
        nvidia-cusparse==12.6.3.3 nvidia-cusparselt-cu13==0.8.0 nvidia-nccl-cu13==2.28.9
        nvidia-nvjitlink==13.0.88 nvidia-nvshmem-cu13==3.4.5 nvidia-nvtx==13.0.85""",
}


class TorchPin(NamedTuple):
    """A torch release, and the version of an NVIDIA package that it pins."""

    torch: str
    version: Version


def oldest_pin(package: str) -> TorchPin | None:
    """Return the first torch release that pins an NVIDIA package, with the pinned version."""
    for torch, pins in PINS.items():
        for pin in pins.split():
            name, _, version = pin.partition("==")
            if name == package:
                return TorchPin(torch, Version(version))
    return None
