"""Build logs, which stay in the cache after the run."""

import os
import re
import time
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.build.job import Job

_KEPT = 200


def new_log(kind: str, project: str, job: Job) -> Path:
    """An empty log. Names begin with the time, so the oldest sort first and are the ones dropped."""
    folder = cache.section("logs")
    for old in sorted(folder.glob("[0-9]*.log"))[:-_KEPT]:
        old.unlink(missing_ok=True)
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    name = re.sub(r"[^\w.-]+", "_", project)[:60]
    log = (
        folder
        / f"{when}-{kind}-{name}-{job.arch}-{job.cuda.tag}-{job.python.abi_tag}-{os.urandom(2).hex()}.log"
    )
    log.touch()
    return log
