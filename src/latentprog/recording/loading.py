"""Loading a language model and its tokenizer by name."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from latentprog._files import PathLike, as_path

Tokenizer = transformers.PreTrainedTokenizerBase


def load_model(
    name: PathLike,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    revision: str | None = None,
) -> transformers.PreTrainedModel:
    """Load a causal language model from the Hugging Face Hub or a folder.

    Args:
        name: The model's name or folder.
        dtype: By default the checkpoint's dtype on a GPU, and float32 on a CPU, where half
            precision is slow.
        device_map: As in transformers. By default the model is spread over the GPUs, if any.
        revision: A branch, tag or commit on the Hub.
    """
    source = source_of(name)
    if device_map is None:
        device_map = "auto" if torch.accelerator.is_available() else "cpu"
    if dtype is None:
        on_cpu = str(device_map) == "cpu" or not torch.accelerator.is_available()
        dtype = torch.float32 if on_cpu else "auto"
    auto = _auto_class(_config(name, revision))
    model: transformers.PreTrainedModel = auto.from_pretrained(
        source, dtype=dtype, device_map=device_map, revision=revision
    )
    return model


def load_outline(name: PathLike, revision: str | None) -> Any:
    """A model's modules without their weights, which takes only its config."""
    config = _config(name, revision)
    with torch.device("meta"):
        return _auto_class(config).from_config(config).eval()


def load_tokenizer(name: PathLike, *, revision: str | None = None) -> Tokenizer:
    """Load a model's tokenizer from the Hugging Face Hub or a folder."""
    # Mistral's own tokenizer class has neither character offsets nor a Jinja template.
    tokenizer: Tokenizer = transformers.AutoTokenizer.from_pretrained(
        source_of(name), revision=revision, mistral_format=False
    )
    return tokenizer


def cached_commit(name: PathLike, revision: str | None) -> str | None:
    """The Hub commit that a model just loaded by name came from; None for a folder."""
    if Path(source := source_of(name)).is_dir():
        return None
    config = try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def source_of(name: PathLike) -> str:
    """A folder's absolute path, or else the name on the Hub."""
    folder = as_path(name)
    if folder.is_dir():
        return str(folder)
    if isinstance(name, os.PathLike) or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no folder {folder} to load a model or tokenizer from.")
    return name


def _config(name: PathLike, revision: str | None) -> Any:
    source = source_of(name)
    try:
        return transformers.AutoConfig.from_pretrained(source, revision=revision)
    except OSError as error:
        # Offline, transformers blames the connection, and does not say what it looked for.
        error.add_note(
            f"Cannot load the model {source!r}. Is that its folder or its name on the Hub?"
        )
        raise


def _auto_class(config: Any) -> Any:
    # Some multimodal checkpoints, Ministral 3 among them, have no text-only class.
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(
        f"{config.name_or_path} is a {config.model_type} model, which transformers cannot load as "
        "a causal language model. Choose one that generates text."
    )
