"""Runs, their steps and program versions, and their labels. Nothing here imports torch."""

from latentprog.trajectories.dataset import TrajectoryDataset
from latentprog.trajectories.messages import Message, Step, ToolCall
from latentprog.trajectories.own_readers import Reader
from latentprog.trajectories.properties import PROPERTIES, Timing
from latentprog.trajectories.tokens import RecordedTokens, StepTokens
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.versions import E0_STEP, ProgramVersion, TestResults

__all__ = [
    "E0_STEP",
    "PROPERTIES",
    "Message",
    "ProgramVersion",
    "Reader",
    "RecordedTokens",
    "Step",
    "StepTokens",
    "TestResults",
    "Timing",
    "ToolCall",
    "Trajectory",
    "TrajectoryDataset",
]
