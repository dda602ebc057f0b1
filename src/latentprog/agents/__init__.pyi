from .actions import Rewrite as Rewrite
from .actions import Shell as Shell
from .environment import SnapshottingEnvironment as SnapshottingEnvironment
from .generation import generate_runs as generate_runs
from .local_model import LocalModel as LocalModel
from .rollout import StepCallback as StepCallback
