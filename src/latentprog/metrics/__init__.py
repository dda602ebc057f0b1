"""Scores on plain arrays."""

from .bootstrap import Estimate as Estimate
from .bootstrap import TaskBootstrap as TaskBootstrap
from .calibration import brier as brier
from .calibration import ece as ece
from .geometry import cka as cka
from .geometry import cka_null as cka_null
from .geometry import clsa as clsa
from .geometry import clsa_null as clsa_null
from .geometry import rsa as rsa
from .geometry import rsa_null as rsa_null
from .ranking import auc as auc
from .retrieval import cross_language_top1 as cross_language_top1
from .retrieval import recall_at_k as recall_at_k
from .retrieval import two_way_choice as two_way_choice
