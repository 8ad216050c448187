"""What named projects need in order to build, from `data/recipes.toml`."""

import os
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from tms_wheelkit.builder.source.project import Project
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import DATA
from tms_wheelkit.settings.keys import Settings, changed, layered
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.settings.values import conda_name, size

FILE = DATA / "recipes.toml"
# Nothing that picks a target or runs a command.
_KEYS = ("env", "build-requires", "config-settings", "conda-packages")


@dataclass(frozen=True)
class Recipe:
    name: str
    versions: SpecifierSet
    settings: Settings
    memory_per_compiler: int | None

    def beneath(self, settings: Settings, *, in_container: bool) -> Settings:
        """A container inherits no variable, and takes its libraries from its image."""
        ours = self.settings
        env, conda = dict(ours.env), settings.conda_packages
        if not in_container:
            env = {name: os.environ.get(name) or value for name, value in env.items()}
            named = set(map(conda_name, conda))
            conda += tuple(spec for spec in ours.conda_packages if conda_name(spec) not in named)
        tables = changed(Settings(), env=env, config_settings=dict(ours.config_settings))
        return changed(layered(tables, settings), conda_packages=conda)

    def completing(self, project: Project) -> Project:
        """Its requirements count as declared: the project's bounds still hold, and the user's replace both."""
        requires = (*project.build_requires, *self.settings.build_requires)
        return replace(project, build_requires=requires, memory_per_compiler=self.memory_per_compiler)


def read_recipes() -> list[Recipe]:
    recipes = []
    for name, entries in read_toml(FILE).items():
        for entry in entries:
            table = dict(entry)
            versions, memory = SpecifierSet(table.pop("versions")), table.pop("memory-per-compiler", None)
            if others := sorted(table.keys() - _KEYS):
                raise SettingsError(
                    f"the recipe for {name} sets {others[0]}", fix=f"keep to {', '.join(_KEYS)}"
                )
            recipes.append(Recipe(name, versions, Settings(**table), size(memory) if memory else None))
    return recipes


def find_recipe(project: Project) -> Recipe | None:
    """A checkout whose version only its build can tell gets the last recipe, which is for the newest releases."""
    for recipe in reversed(read_recipes()):
        fits = project.version is None or recipe.versions.contains(project.version, prereleases=True)
        if recipe.name == project.name and fits:
            return recipe
    return None
