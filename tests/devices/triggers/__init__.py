"""Each fault's trigger in plain torch. A module's TRIGGERS maps name: (trigger, right, wrong)."""

import importlib
import pkgutil

TRIGGERS = {
    name: row
    for module in pkgutil.iter_modules(__path__)
    for name, row in getattr(
        importlib.import_module(f"{__name__}.{module.name}"), "TRIGGERS", {}
    ).items()
}
