"""The wheel is pure Python, and carries csrc/ as source.

With NORMOPS_BUILD=host it carries the fast path and the CPU kernels too, built for the torch that is installed, and
with host,cuda also the CUDA kernels:
`NORMOPS_BUILD=host pip install --no-build-isolation .`
"""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
PARTS = os.environ.get("NORMOPS_BUILD", "").replace(",", " ").split()


class BuildPy(build_py):
    def run(self) -> None:
        if self.editable_mode:
            package = ROOT / "normops"
        else:
            package = Path(self.build_lib) / "normops"
            shutil.rmtree(package, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "csrc")
        super().run()
        if not PARTS:
            return
        if unknown := set(PARTS) - {"host", "cuda"}:
            raise SystemExit(f"NORMOPS_BUILD takes host, cuda or host,cuda, not {', '.join(unknown)}")
        sys.path.insert(0, str(ROOT))
        from normops.backends import build

        libraries = [*PARTS, *(build.cpu_libraries() if build.HOST in PARTS else [])]
        for outcome in build.build_all(libraries, package.resolve() / "prebuilt", retry=True).values():
            if isinstance(outcome, build.BuildError):
                raise SystemExit(f"normops: {outcome}")
            outcome.with_suffix(".lock").unlink(missing_ok=True)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(PARTS)


setup(
    packages=find_packages(include=["normops*"]),
    package_data={"normops": ["py.typed"]},
    include_package_data=False,
    cmdclass={"build_py": BuildPy},
    distclass=MaybeBinary,
)
