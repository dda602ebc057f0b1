"""Model access, chat rendering, the recorder and the store."""

from latentprog.recording.run_files import DamagedFileError, RunInfo
from latentprog.recording.store import ActivationStore

__all__ = ["ActivationStore", "DamagedFileError", "RunInfo"]
