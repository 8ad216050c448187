"""Recipes: what well-known projects need in order to build, from `data/recipes.toml` and the user's own files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit.builder.source.project import Project
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import DATA
from tms_wheelkit.settings.keys import Settings, merge_settings, with_values
from tms_wheelkit.settings.sources import parse_table, read_toml
from tms_wheelkit.settings.values import conda_name, did_you_mean, size

BUILT_IN_RECIPES = DATA / "recipes.toml"
# The settings that a recipe may have. None of them chooses a target or runs a command.
_SETTING_KEYS = ("env", "build-requires", "config-settings", "conda-packages", "patch")
_KEYS = ("versions", "source", "memory-per-compiler", *_SETTING_KEYS)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to build some versions of one project."""

    name: str
    versions: SpecifierSet
    settings: Settings
    memory_per_compiler: int | None  # in bytes
    source: str | None  # a git+ URL, which may contain {version}

    def as_defaults(self, settings: Settings, *, in_container: bool) -> Settings:
        """Return `settings`, with the recipe's variables, config settings and conda packages as defaults.

        A container inherits no variables, and takes its libraries from its image and not from conda.
        """
        env = dict(self.settings.env)
        conda_packages = settings.conda_packages
        if not in_container:
            env = {name: os.environ.get(name) or value for name, value in env.items()}
            given = set(map(conda_name, conda_packages))
            conda_packages += tuple(
                spec for spec in self.settings.conda_packages if conda_name(spec) not in given
            )
        defaults = with_values(Settings(), env=env, config_settings=dict(self.settings.config_settings))
        return with_values(merge_settings(defaults, settings), conda_packages=conda_packages)

    def apply_to_project(self, project: Project) -> Project:
        """Return the project with the recipe's build requirements and memory estimate.

        The requirements count as declared, so the project's own bounds still hold, and the user's replace both.
        """
        requires = (*project.build_requires, *self.settings.build_requires)
        return replace(project, build_requires=requires, memory_per_compiler=self.memory_per_compiler)

    def with_fallback(self, other: "Recipe") -> "Recipe":
        """Return this recipe, with the values of `other` for whatever it does not set."""
        return replace(
            self,
            settings=merge_settings(other.settings, self.settings),
            memory_per_compiler=self.memory_per_compiler or other.memory_per_compiler,
            source=self.source or other.source,
        )


def find_recipe(name: str | None, version: Version | None, settings: Settings) -> Recipe | None:
    """Return the recipe for a release, merged from all recipe files. A later file wins over an earlier one.

    Without a version, each file's last recipe for the project counts, which is that for the newest releases.
    """
    if settings.no_recipe:
        return None
    project = canonicalize_name(name or "")
    merged = None
    for file in (BUILT_IN_RECIPES, *settings.recipes):
        matching = [recipe for recipe in read_recipes(file) if recipe.name == project]
        if version:
            matching = [recipe for recipe in matching if recipe.versions.contains(version, prereleases=True)]
        if matching:
            merged = matching[-1].with_fallback(merged) if merged else matching[-1]
    return merged


def read_recipes(file: Path) -> Iterator[Recipe]:
    """Yield the recipes of a TOML file, in order."""
    for name, value in read_toml(file).items():
        tables = value if isinstance(value, list) else [value]
        for table in tables:
            if not isinstance(table, dict):
                raise SettingsError(f"{file}: {name} is not a recipe", fix="begin each one with [[PROJECT]]")
            try:
                yield _parse_recipe(name, table, file)
            except SettingsError as error:
                raise SettingsError(f"the recipe for {name}: {error.message}", fix=error.fix) from None


def _parse_recipe(name: str, table: dict[str, Any], file: Path) -> Recipe:
    """Return the recipe that one TOML table describes."""
    if unknown := sorted(table.keys() - _KEYS):
        raise SettingsError(
            f"{file} sets {unknown[0]}",
            fix=f"{did_you_mean(unknown[0], _KEYS)} A recipe has {', '.join(_KEYS)}",
        )
    versions = str(table.get("versions", ""))
    try:
        specifier = SpecifierSet(versions)
    except InvalidSpecifier:
        raise SettingsError(
            f"{file} has versions = {versions!r}", fix='write a range, such as ">=1,<2"'
        ) from None
    source = str(table.get("source", ""))
    if source and not source.startswith("git+"):
        source = f"git+{source}"
    memory = str(table.get("memory-per-compiler", ""))
    return Recipe(
        name=canonicalize_name(name),
        versions=specifier,
        settings=parse_table({key: table[key] for key in _SETTING_KEYS if key in table}, file),
        memory_per_compiler=size(memory) if memory else None,
        source=source or None,
    )
