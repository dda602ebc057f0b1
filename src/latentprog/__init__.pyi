from .trajectories import Trajectory as Trajectory
from .trajectories import TrajectoryDataset as TrajectoryDataset
from .recording import ActivationStore as ActivationStore
from .recording import ActivationRecorder as ActivationRecorder
from . import metrics as metrics
from . import equivalence as equivalence
from .equivalence import ProgramCorpus as ProgramCorpus
from .probes import ContrastivePCA as ContrastivePCA
