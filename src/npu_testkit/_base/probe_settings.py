"""The names of the probes, and a project's defaults for them. Free of torch, so that the plugin can check them."""

from __future__ import annotations

import os

from npu_testkit._base import settings

PROBES_VARIABLE = "NPU_TESTKIT_PROBES"
SKIP_PROBES_VARIABLE = "NPU_TESTKIT_SKIP_PROBES"
MAY_REFUSE_VARIABLE = "NPU_TESTKIT_MAY_REFUSE"
ROLES_VARIABLE = "NPU_TESTKIT_ROLES"
REPRODUCERS_VARIABLE = "NPU_TESTKIT_REPRODUCERS"

ROLES = ("output", "scratch", "fixed")
CLASSES = {
    "layouts": ("transposed", "permuted", "stepped", "sliced", "offset", "expanded"),
    "formats": ("internal", "plain"),
    "sizes": ("empty", "one", "unaligned", "aligned", "large", "blocks", "grid"),
    "values": ("large", "tiny", "signs", "zeros", "nan", "inf", "integers", "padding", "scalars"),
    "memory": ("allocations", "inputs", "outputs", "lanes"),
    "repeat": ("runs", "calls", "backward", "order", "autotune"),
    "opcheck": ("schema", "fake"),
}
"""Each probe, with its classes of variants. A user names a class as "sizes: empty"."""


def parse_names(text: str, source: str) -> tuple[str, ...]:
    """Return the probes and classes in a setting. A single variant belongs to one call, so a setting names none."""
    names = []
    for entry in settings.entries(text.lower()):
        probe, colon, kind = entry.partition(":")
        if probe not in CLASSES and entry not in ("all", "none"):
            raise ValueError(f"{source} names {entry!r}; valid values are all, none, {', '.join(CLASSES)}")
        if colon and kind not in CLASSES[probe]:
            raise ValueError(f"{source} names '{probe}: {kind}'; {probe} has the classes {', '.join(CLASSES[probe])}")
        if entry != "none":
            names.append(f"{probe}: {kind}" if colon else probe)
    return tuple(names)


def parse_roles(text: str, source: str) -> dict[str, str]:
    roles = {}
    for entry in settings.entries(text):
        name, _, role = entry.partition(":")
        if not (name.isidentifier() and role):
            raise ValueError(f"{source} is {text!r}; give parameter names with roles, such as out=output, work=scratch")
        roles[name] = settings.parse_choice(role, ROLES, f"the role of {name} in {source}")
    return roles


def names_in(variable: str) -> tuple[str, ...]:
    return parse_names(os.environ.get(variable, ""), variable)


def roles() -> dict[str, str]:
    return parse_roles(os.environ.get(ROLES_VARIABLE, ""), ROLES_VARIABLE)


def reproducers_folder() -> str:
    return os.environ.get(REPRODUCERS_VARIABLE, "").strip()
