"""The operator's own datasets, transforms and collate functions. Only workers import them."""

import functools
import importlib
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

from batchwire_server.errors import BadSample

Function = TypeVar("Function", bound=Callable[..., Any])


class Registered(NamedTuple):
    function: Callable[..., Any]
    collates: bool
    deterministic: bool
    kinds: Mapping[str, str]


class Code(NamedTuple):
    """Where a configuration's code is."""

    folder: str = ""
    modules: tuple[str, ...] = ()


class UserError(Exception):
    """Wraps what the user's code raised, so that it is not taken for one of ours."""


_registry: dict[tuple[str, str], Registered] = {}


def _register(
    function: Function, collates: bool, deterministic: bool, kinds: Mapping[str, str]
) -> Function:
    _registry[function.__module__, function.__name__] = Registered(
        function, collates, deterministic, dict(kinds)
    )
    return function


@overload
def transform(function: Function, /) -> Function: ...
@overload
def transform(
    *, deterministic: bool = False, kinds: Mapping[str, str] = {}
) -> Callable[[Function], Function]: ...
def transform(
    function: Any = None, /, *, deterministic: bool = False, kinds: Mapping[str, str] = {}
) -> Any:
    """Register `function(sample, **values) -> sample` under its own name, for `T.Custom`.

    `deterministic` promises that it draws no random numbers, so its results may be cached. `kinds`
    says what the fields that it gives are, such as {"depth": "dense"}.
    """
    register = functools.partial(
        _register, collates=False, deterministic=deterministic, kinds=kinds
    )
    return register(function) if function else register


def collate(function: Function, /) -> Function:
    """Register `function(samples, **values) -> batch` under its own name, for `T.Custom`."""
    return _register(function, collates=True, deterministic=False, kinds={})


def import_from(folder: str, module: str) -> Any:
    sys.dont_write_bytecode = True  # the folder may be the data's
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if module not in sys.modules:
        seed_everything(0)  # so that whatever it draws as it loads is the same in every worker
    return importlib.import_module(module)


@functools.cache
def registered(code: Code) -> dict[str, Registered]:
    """The functions of these modules and of the packages' submodules."""
    for module in code.modules:
        import_from(code.folder, module)
    return {
        name: entry
        for (module, name), entry in _registry.items()
        if any(f"{module}.".startswith(f"{listed}.") for listed in code.modules)
    }


def seed_everything(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    if "albumentations" in sys.modules:
        _make_albumentations_follow_random()


@functools.cache
def _make_albumentations_follow_random() -> None:
    """Its pipelines keep generators of their own, which no global seed reaches."""
    compose = sys.modules["albumentations"].Compose
    original = compose.__call__

    def seeded(self: Any, *arguments: Any, **data: Any) -> Any:
        self.set_random_seed(random.getrandbits(32))
        return original(self, *arguments, **data)

    if hasattr(compose, "set_random_seed"):
        compose.__call__ = seeded


def call(function: Callable[..., Any], /, *arguments: Any, **values: Any) -> Any:
    try:
        return function(*arguments, **values)
    except OSError as error:
        if error.errno:  # a fault of the storage is tried again
            raise
        raise UserError(f"{type(error).__name__}: {error}") from error
    except (Exception, SystemExit) as error:
        if isinstance(error, BadSample):
            raise
        raise UserError(f"{type(error).__name__}: {error}") from error
