"""Makes a process look as if only some distributions were installed."""

import sys
from importlib import metadata

GPU_CHECK_NEEDS = ("torch", "torchvision", "triton", "transformers", "timm", "matplotlib", "protobuf")
"""What `make gpu-check` says that it needs, beside what these require themselves."""


def with_requirements(names):
    """Return the distributions, with all that they require."""
    from packaging.requirements import Requirement

    found, waiting = set(), list(names)
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distribution.name not in found:
            found.add(distribution.name)
            for requirement in map(Requirement, distribution.requires or ()):
                if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                    waiting.append(requirement.name)
    return tuple(sorted(found))


def hide_all_but(distributions):
    """Make every other distribution's modules fail to import, and be reported as not found."""
    kept = {*distributions, "shardline"}
    for module, owners in metadata.packages_distributions().items():
        if kept.isdisjoint(owners) and module != "tests" and module not in sys.stdlib_module_names:
            sys.modules.setdefault(module, None)
