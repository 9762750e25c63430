"""Which modules are wrapped, as they are imported."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from memtype import Cache
from memtype._arguments import checked_range
from memtype._check import calls, mooncake, nixl, owners, pages, pins, verbs
from memtype._report.dump import supervisor

_MODULES: dict[str, Callable[[ModuleType], None]] = {
    "mooncake.engine": mooncake.wrap_engine,
    "mooncake.store": mooncake.wrap_store,
    "pyverbs.mr": verbs.wrap_regions,
    "pyverbs.wr": verbs.wrap_requests,
    "pyverbs.qp": verbs.wrap_queues,
    "torch.cuda": pins.wrap_torch,
    "cupy_backends.cuda.api.runtime": pins.wrap_cupy,
    "cuda.bindings.driver": pins.wrap_driver,
    "cuda.bindings.runtime": pins.wrap_runtime,
}


def expect(package: str) -> None:
    """Arranges to wrap a package's modules when they are imported."""
    modules = {name: wrap for name, wrap in _MODULES.items() if name.startswith(f"{package}.")}
    if package.startswith("nixl"):  # nixl, nixl_cu12, nixl_cu13, nixl_rocm...
        modules = {f"{package}._bindings": nixl.wrap}
    calls.hidden.add(package.removesuffix("_backends"))
    for name, wrap in modules.items():
        register_post_import_hook(functools.partial(_wrap, wrap), name)


def _wrap(wrap: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        wrap(module)
    except Exception as error:  # a version that we do not know
        supervisor.tell_the_command(f"{module.__name__} was not checked: {error!r}")


def _noting_the_programs_guards(vouch: Any) -> Any:
    def noting(cache: Cache, address: Any, *args: Any, **kwargs: Any) -> Any:
        found = vouch(cache, address, *args, **kwargs)
        if cache.name != pages.CACHE_NAME:
            owners.guarded_by_the_program.add(checked_range(address, 0)[0])
        return found

    return noting


calls.replace(Cache, "_vouch", _noting_the_programs_guards)
