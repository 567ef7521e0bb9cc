"""Python imports this file at startup. It connects the virtual GPU as soon as the process has imported torch."""

import importlib.machinery
import sys


class TorchImportHook:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        exec_torch = spec.loader.exec_module

        def exec_and_connect(module):
            exec_torch(module)
            sys.meta_path.remove(TorchImportHook)
            importlib.import_module("virtual_gpu.connection").connect()

        spec.loader.exec_module = exec_and_connect
        return spec


sys.meta_path.insert(0, TorchImportHook)
