"""What it costs to know which model made a store, beside loading that model.

python benchmarks/origin.py [MODEL]
"""

import sys

import numpy as np
from timing import print_machine, timed

import latentprog as lp
from latentprog.recording.forward import Forward
from latentprog.recording.origin import N_TOKENS

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
print_machine("transformers")
first, _ = timed(lambda: lp.recording.load_model(name))
loading, model = timed(lambda: lp.recording.load_model(name), repeats=3)
stream = lp.recording.ResidualStream(model)
forward, ids = Forward(stream, [stream.n_blocks], None), np.arange(N_TOKENS)[None]
print(f"{name} loads in {first:.2f} s at first, and then in {loading:.2f} s")
for what, call in {
    "the fingerprint": lambda: stream.fingerprint,
    f"{N_TOKENS} tokens through every block": lambda: forward.states(ids),
    "one token, which learning the rows' dtype takes": lambda: forward.states(ids[:, :1]),
}.items():
    seconds, _ = timed(call, repeats=3)
    print(f"{what:<50} {seconds:6.2f} s  {seconds / loading:6.1%}")
