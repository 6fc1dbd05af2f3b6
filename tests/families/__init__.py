"""One module a family, each with a `SUBJECT` that the common tests run on."""

import importlib
import pkgutil

SUBJECTS = {
    found.name: importlib.import_module(f"{__name__}.{found.name}").SUBJECT for found in pkgutil.iter_modules(__path__)
}
