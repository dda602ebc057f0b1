from .anonymizing import anonymize as anonymize
from .corpus import ProgramCorpus as ProgramCorpus
from .embedding_pass import embed as embed
from .embeddings import Embeddings as Embeddings
from .programs import Program as Program
from .readouts import build_prompt as build_prompt
from .result import EquivalenceResult as EquivalenceResult
from .study import EquivalenceStudy as EquivalenceStudy
