from .trajectories import Trajectory as Trajectory
from .trajectories import TrajectoryDataset as TrajectoryDataset
from .recording import ActivationStore as ActivationStore
