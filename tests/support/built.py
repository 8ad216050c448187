"""Wheels as if a build had just made them."""

from tms_wheelkit.builder.finish import stamp_wheel
from tms_wheelkit.builder.job import Job, RawWheel
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import PythonVersion


def job(cuda="13.0", arch="aarch64"):
    return Job(arch, CudaVersion.parse(cuda), PythonVersion(12))


def marked(wheel, cuda="13.0", *, local_version=False, **facts):
    raw = RawWheel(path=wheel, **({"gpus": ()} | facts))
    return stamp_wheel(
        raw, job(cuda), wheel.parent / "marked", label=job(cuda).cuda.tag if local_version else None
    )
