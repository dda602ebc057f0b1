"""Whole studies on the data that ships with the library: `python -m latentprog.demo`."""

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
