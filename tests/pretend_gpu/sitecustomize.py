"""With PRETEND_GPUS set, install `pretend_gpu` as soon as torch is imported, and no sooner."""

import importlib.util
import os
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)  # the caller may only be asking whether torch exists
        if spec:
            load = spec.loader.exec_module

            def load_and_pretend(module):
                load(module)
                importlib.import_module("pretend_gpu").install()

            spec.loader.exec_module = load_and_pretend
        return spec


if int(os.environ.get("PRETEND_GPUS") or 0):
    sys.meta_path.insert(0, AfterTorch())
