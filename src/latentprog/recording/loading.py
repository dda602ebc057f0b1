"""Loading a language model and its tokenizer by name."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from latentprog._files import PathLike


def load_model(
    name: PathLike,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    revision: str | None = None,
) -> Any:
    """Load a causal language model from the Hugging Face Hub or a folder.

    Args:
        name: The model's name or folder.
        dtype: By default the checkpoint's dtype on a GPU, and float32 on a CPU, where half
            precision is slow.
        device_map: As in transformers. By default the model is spread over the GPUs, if any.
        revision: A branch, tag or commit on the Hub.
    """
    source = _source(name)
    if device_map is None:
        device_map = "auto" if torch.accelerator.is_available() else "cpu"
    if dtype is None:
        on_cpu = str(device_map) == "cpu" or not torch.accelerator.is_available()
        dtype = torch.float32 if on_cpu else "auto"
    config = transformers.AutoConfig.from_pretrained(source, revision=revision)
    # Some multimodal checkpoints, Ministral 3 among them, have no text-only class.
    text_only = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = (
        transformers.AutoModelForCausalLM if text_only else transformers.AutoModelForImageTextToText
    )
    return auto.from_pretrained(source, dtype=dtype, device_map=device_map, revision=revision)


def load_tokenizer(name: PathLike, *, revision: str | None = None) -> Any:
    """Load a model's tokenizer from the Hugging Face Hub or a folder."""
    # Mistral's own tokenizer class has neither character offsets nor a Jinja template.
    return transformers.AutoTokenizer.from_pretrained(
        _source(name), revision=revision, mistral_format=False
    )


def cached_commit(name: PathLike, revision: str | None) -> str | None:
    """The Hub commit that a model just loaded by name came from; None for a folder."""
    if Path(source := _source(name)).is_dir():
        return None
    config = try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def _source(name: PathLike) -> str:
    folder = Path(name).expanduser()
    return str(folder) if folder.is_dir() else os.fspath(name)
