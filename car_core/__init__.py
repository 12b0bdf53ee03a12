"""CAR Workbench: find the step that made an agent fail, by experiment.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import lazy_loader

from car_core.file_access import install_audit_hook

install_audit_hook()  # early, to see what the user's modules read when they are imported

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
