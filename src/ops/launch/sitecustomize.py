"""Makes the packages of `imgbuild run --dev` win over a checkout in the current folder."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Optional


class DevFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Optional[ModuleSpec]:
        for merged in os.environ.get("IMGBUILD_DEV", "").split(":"):
            folder, package = os.path.split(merged)
            if package == name:
                return PathFinder.find_spec(name, [folder])
        return None


sys.meta_path.insert(0, DevFinder())
