"""Which image a build runs in."""

import configparser
import tomllib
from importlib import resources

from tms_wheelkit.build.container_backend.project import ProjectOptions
from tms_wheelkit.build.job import Job
from tms_wheelkit.platforms import Arch
from tms_wheelkit.settings.keys import Settings

_PLAIN = "manylinux_2_28"


def chosen_image(job: Job, settings: Settings, project: ProjectOptions) -> str:
    if named := settings.image or project.image:
        return _full_name(job.fill(named), job.arch)
    release = f"{job.cuda.major}.{job.cuda.minor}"
    defaults = tomllib.loads(resources.files("tms_wheelkit").joinpath("data/images.toml").read_text("utf-8"))
    if release in defaults["cuda"]:
        return str(defaults[job.arch]).format(cuda=release)
    return _full_name(_PLAIN, job.arch)


def _full_name(image: str, arch: Arch) -> str:
    """cibuildwheel's short names, such as manylinux_2_28, stand for the images that it pins."""
    pins = configparser.ConfigParser(inline_comment_prefixes=("#",))
    pins.read_string(
        resources.files("cibuildwheel").joinpath("resources/pinned_docker_images.cfg").read_text("utf-8")
    )
    return pins[arch].get(image, image)
