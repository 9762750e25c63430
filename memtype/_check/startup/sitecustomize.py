"""Starts the checker. `memtype run --check` puts this folder first on PYTHONPATH.

Any Python under the command runs this file, whatever its version, and with or without memtype. So
this file imports nothing new until the program asks for a library that registers memory.
"""

import _imp
import os
import sys

_PACKAGES = ("mooncake", "pyverbs", "torch", "cupy_backends", "cuda")


class _Tripwire:
    """An import finder that never finds a module.

    It only notices when a package is about to be imported, and has the checker wrap that package.
    """

    seen = frozenset([""])

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if package in self.seen or not (package in _PACKAGES or package.startswith("nixl")):
            return
        self.seen |= {package}
        # Finders run under the global import lock. Importing while holding that lock would deadlock
        # with a thread that is in the middle of importing one of the same modules.
        depth = _release_import_lock()
        try:
            from memtype._check import libraries

            libraries.expect(package)
        except Exception as error:
            _tell_the_command(f"{package} was not checked in {sys.executable}: {error!r}")
        finally:
            for _ in range(depth):
                _imp.acquire_lock()

    def invalidate_caches(self) -> None:
        pass


def _release_import_lock() -> int:
    depth = 0
    while True:
        try:
            _imp.release_lock()
        except RuntimeError:
            return depth
        depth += 1


def _tell_the_command(problem: str) -> None:
    try:
        with open(os.path.join(os.environ["_MEMTYPE_CHECK"], "problems"), "a") as file:
            file.write(problem + "\n")
    except (OSError, ValueError):
        return  # the command has ended, or runs on another host


if os.environ.get("_MEMTYPE_CHECK"):
    sys.meta_path.insert(0, _Tripwire())

# Now import the user's own sitecustomize. If there is none, `site` ignores the error.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules[__name__]
__import__(__name__)
