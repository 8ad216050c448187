"""Postpone torch's import, which takes seconds, until a setup.py uses more of torch than its build support.

Until then, `torch` and a few of its packages are stand-ins: modules whose code has not run. They hold the
answers that an earlier real import of the same torch gave. Reading, setting or importing anything else runs
the real import first. From then on, each stand-in forwards everything to the real module.
"""

import importlib
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any


def in_torch(names: str) -> list[str]:
    """Split a text into names, and put "torch." before each."""
    return [f"torch.{name}" for name in names.split()]


STAND_INS = ["torch", *in_torch("_C __config__ backends backends.cuda backends.mps cuda monitor utils xpu")]
# These modules and their submodules are imported normally. They are plain Python, and use little of the rest.
BUILD_SUPPORT = in_torch("""
    _appdirs _strobelight _utils_internal _vendor torch_version version utils._cpp_extension_versioner
    utils._filelock utils.cpp_extension utils.file_baton utils.hipify""")
# Values that are fixed when torch is compiled. A name that ends in () is a function with no arguments.
QUESTIONS = in_torch("""
    compiled_with_cxx11_abi() _C._GLIBCXX_USE_CXX11_ABI _C._PYBIND11_BUILD_ABI _C._PYBIND11_COMPILER_TYPE
    _C._PYBIND11_STDLIB __config__.parallel_info() backends.cuda.is_built() backends.mps.is_built() cuda._is_compiled()
    xpu._is_compiled() utils.cmake_prefix_path""")
# torch's file lock times itself with this, for statistics that nothing in a build reads.
WAIT_COUNTER = "torch.monitor._WaitCounter"
# Stands for torch's directory in a recorded answer, since each build has torch in another place.
TORCH_DIR_PLACEHOLDER = "<torch>"
# Registers a function to be called with the named module, once that has been imported.
AfterImport = Callable[[str, Callable[[Any], None]], None]


def is_in_package(module_name: str, package: str) -> bool:
    """Return whether a module is the package itself, or lies anywhere below it."""
    return f"{module_name}.".startswith(f"{package}.")


class LazyTorch:
    """Imports torch's modules as stand-ins, whose code has not run, until something needs the real torch."""

    def __init__(self, answers_file: str, gpu_answers: Mapping[str, Any], after_import: AfterImport) -> None:
        """Read what an earlier real import saved in `answers_file`. Without that, no stand-ins are used."""
        self.answers_file = answers_file
        self.gpu_answers = gpu_answers
        self.after_import = after_import
        # From a real import: "answers" to the QUESTIONS, and the names of all the modules that it "imported".
        self.recorded: dict[str, Any] = {}
        with suppress(OSError, ValueError), open(answers_file, "rb") as file:
            self.recorded = json.load(file)
        self.is_lazy = bool(self.recorded)  # False once the real import has begun
        self.lock = threading.RLock()

    def load(self, name: str, load_normally: Callable[[], ModuleType]) -> ModuleType:
        """Import one of torch's modules that is not yet in sys.modules."""
        if name == "torch" and not self.recorded:
            return self.load_and_record(load_normally)
        if self.is_lazy and name in STAND_INS:
            return self.add_stand_in(name)
        if not any(is_in_package(name, package) for package in BUILD_SUPPORT):
            self.import_real_torch()
        return sys.modules.get(name) or load_normally()

    def load_and_record(self, load_normally: Callable[[], ModuleType]) -> ModuleType:
        """Run torch's real import, and save the values and module names that later builds' stand-ins need."""
        environment_before = dict(os.environ)
        modules_before = set(sys.modules)
        torch = load_normally()

        answers = {}
        for question in QUESTIONS:
            module_name, _, name = question.removesuffix("()").rpartition(".")
            if hasattr(sys.modules.get(module_name), name):
                value = getattr(sys.modules[module_name], name)
                answers[question] = value() if question.endswith("()") else value

        # Stand-ins cannot imitate a torch with another layout, or one whose import sets variables.
        has_usual_layout = all(name in sys.modules for name in ("torch._C", "torch.cuda", "torch.utils"))
        if has_usual_layout and dict(os.environ) == environment_before:
            text = json.dumps({"answers": answers, "imported": sorted(sys.modules.keys() - modules_before)})
            text = text.replace(json.dumps(torch.__path__[0])[1:-1], TORCH_DIR_PLACEHOLDER)
            with suppress(OSError):
                with open(f"{self.answers_file}.{os.getpid()}", "w") as file:
                    file.write(text)
                os.replace(file.name, self.answers_file)
        return torch

    def add_stand_in(self, name: str) -> ModuleType:
        """Create a module object without running the module's code, and register it as an import would."""
        spec = find_spec(name)  # this imports the parent
        if not spec:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        # From a spec with no loader, since creating an extension module would load its file.
        module = module_from_spec(ModuleSpec(name, None))
        vars(module).update(
            __spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=spec.parent
        )
        if spec.submodule_search_locations:
            module.__path__ = spec.submodule_search_locations
        sys.modules[name] = module
        vars(module).update(self.recorded_attributes(name))
        module.__class__ = StandIn

        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
        else:
            self.imitate_side_effects()
        return module

    def recorded_attributes(self, module_name: str) -> dict[str, Any]:
        """Return the values and functions that a module's stand-in can provide without the real import."""
        attributes = dict(self.gpu_answers) if module_name == "torch.cuda" else {}
        for question, value in self.recorded["answers"].items():
            owner, _, name = question.removesuffix("()").rpartition(".")
            if owner != module_name:
                continue
            if isinstance(value, str):
                value = value.replace(TORCH_DIR_PLACEHOLDER, sys.modules["torch"].__path__[0])
            if question.endswith("()"):
                attributes[name] = lambda answer=value: answer
            else:
                attributes[name] = value
        return attributes

    def missing_attribute(self, module_name: str, name: str) -> Any:
        """Return an attribute that a stand-in does not hold, and run the real import only if that is needed."""
        full_name = f"{module_name}.{name}"
        if self.is_lazy:
            is_cheap_module = full_name in STAND_INS or full_name in BUILD_SUPPORT
            if is_cheap_module and full_name in self.recorded["imported"]:
                return importlib.import_module(full_name)
            if full_name == WAIT_COUNTER:
                return lambda label: SimpleNamespace(guard=nullcontext)
            if full_name == "torch.__version__":
                return importlib.import_module("torch.torch_version").__version__
            # The stand-in would hold these if the real module did.
            if is_cheap_module or full_name in QUESTIONS or name == "__path__":
                raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(self.real_module(module_name), name)

    def real_module(self, name: str) -> ModuleType:
        """Return the real module behind a stand-in, after torch's real import."""
        self.import_real_torch()
        return importlib.import_module(name)

    def import_real_torch(self) -> None:
        """Run torch's real import, unless it has run, and empty the stand-ins so that they forward to it."""
        with self.lock:
            if not self.is_lazy:
                return
            self.is_lazy = False
            earlier_modules = {}
            for name in sorted(sys.modules):
                if is_in_package(name, "torch"):
                    earlier_modules[name] = sys.modules.pop(name)
            importlib.import_module("torch")
            for name, module in earlier_modules.items():
                if isinstance(module, StandIn):
                    own_attributes(module).clear()
                    own_attributes(module)["__name__"] = name
                else:  # the project holds this module and may have changed it, so it replaces the new copy
                    parent, _, child = name.rpartition(".")
                    sys.modules[name] = module
                    setattr(importlib.import_module(parent), child, module)

    def imitate_side_effects(self) -> None:
        """Support code that relies on the libraries and the submodules that torch's real import loads."""
        ExtensionFileLoader.create_module = self.with_retry(ExtensionFileLoader.create_module)  # type: ignore[method-assign]

        def patch_ctypes(ctypes: Any) -> None:
            """Make ctypes import the real torch and try again when a library fails to load."""
            ctypes._dlopen = self.with_retry(ctypes._dlopen)

        self.after_import("ctypes", patch_ctypes)
        for package in {name.rpartition(".")[0] for name in self.recorded["imported"]}:
            if package and not is_in_package(package, "torch"):
                self.after_import(package, self.import_submodules_on_access)

    def with_retry(self, load_library: Any) -> Any:
        """Wrap a function that loads a shared library, so that a failure imports torch and tries again."""

        def load_or_retry(*arguments: Any) -> Any:
            """Load the library. If that fails before torch's real import, run that import and try again."""
            try:
                return load_library(*arguments)
            except (ImportError, OSError):
                if not self.is_lazy:
                    raise
            self.import_real_torch()
            return load_library(*arguments)

        return load_or_retry

    def import_submodules_on_access(self, package: ModuleType) -> None:
        """Let code use, without importing them, the submodules of a package that torch would have imported.

        For example, `import urllib; urllib.request` works after `import torch`.
        """
        original_getattr = vars(package).get("__getattr__")

        def get_submodule(name: str) -> Any:
            """Act as the package's `__getattr__`, and import a submodule if torch would have imported it."""
            full_name = f"{package.__name__}.{name}"
            if full_name in self.recorded["imported"]:
                with suppress(ImportError):
                    return importlib.import_module(full_name)
            if original_getattr:
                return original_getattr(name)
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")

        vars(package)["__getattr__"] = get_submodule


def own_attributes(module: ModuleType) -> dict[str, Any]:
    """Return a stand-in's own attribute dictionary. `vars()` would return the real module's."""
    attributes: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return attributes


class StandIn(ModuleType):
    """A module of torch whose code has not run. It forwards whatever it cannot answer to the real module."""

    def __getattr__(self, name: str) -> Any:
        return lazy_torch.missing_attribute(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute on the real module, unless the import system is only attaching a submodule."""
        is_submodule = sys.modules.get(f"{self.__name__}.{name}", self) is value
        if lazy_torch.is_lazy and is_submodule:  # the import system sets each submodule on its parent
            own_attributes(self)[name] = value
        else:
            setattr(lazy_torch.real_module(self.__name__), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(lazy_torch.real_module(self.__name__), name)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The real module's attributes. Reading this runs torch's real import."""
        return vars(lazy_torch.real_module(self.__name__))

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return lazy_torch.real_module(self.__name__).__doc__


lazy_torch: LazyTorch  # set by `install`


def install(answers_file: str, gpu_answers: Mapping[str, Any], after_import: AfterImport) -> LazyTorch:
    """Create and return this process's one `LazyTorch`, which all stand-ins use."""
    global lazy_torch
    lazy_torch = LazyTorch(answers_file, gpu_answers, after_import)
    return lazy_torch
