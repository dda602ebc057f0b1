"""The one place that first imports mini-swe-agent, which otherwise prints a banner.

Import this module before any other part of `minisweagent`.
"""

import os

from latentprog._extras import needs_extra

os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")

with needs_extra("agents"):
    from minisweagent.environments import get_environment_class
    from minisweagent.environments.docker import DockerEnvironment
    from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.environments.singularity import SingularityEnvironment
    from minisweagent.exceptions import Submitted

__all__ = [
    "BubblewrapEnvironment",
    "DockerEnvironment",
    "LocalEnvironment",
    "SingularityEnvironment",
    "Submitted",
    "get_environment_class",
]
