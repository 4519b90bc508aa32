"""The methods of other libraries that usp wraps, but for `trl_hooks`. Each passes other back ends through.

Importing a file registers its hooks.
"""

from usp.hf.hooks import accelerate_setup, forward_and_backward, fused_losses, groups_as_processes  # noqa: F401
from usp.hf.hooks.active_backend import current_processes as current_processes
from usp.hf.hooks.active_backend import is_usp as is_usp
from usp.hf.hooks.active_backend import sharding_backend as sharding_backend
from usp.hf.patch import install as install
