"""Whether stored work came from the same model, and the same settings, as the work at hand."""

import json
import re
from collections.abc import Mapping
from typing import Any

# A model may move to another folder, so where both sides know the digest, it outranks the name.
DIGEST_OF = {"model": "model_fingerprint", "tokenizer": "vocabulary_hash"}
_FINGERPRINT = re.compile("([0-9a-f]{16})(-[0-9a-f]{16})?")

Identity = tuple[str | None, str | None]
"""A name and a digest. Either may be unknown."""


def is_same_model(first: Identity, second: Identity) -> bool:
    """Weights decide, and names only where weights cannot. What is unknown refutes nothing."""
    (name, digest), (other_name, other_digest) = first, second
    if digest and other_digest:
        ours, theirs = (_FINGERPRINT.fullmatch(each) for each in (digest, other_digest))
        if not (ours and theirs):
            return digest == other_digest
        # The second part knows more, but a fingerprint that release 0.2 stored has only the first.
        part = 2 if ours[2] and theirs[2] else 1
        return ours[part] == theirs[part]
    return not (name and other_name) or name == other_name


def check_resumable(
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    refusal: str,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Refuse to add to stored work that was made with other settings.

    A setting that one side lacks has its default there, or None if it has no default. So an option
    that a later release adds never resumes into work that was done without it.

    Args:
        stored: The settings of the stored work.
        wanted: Those of this call. They are compared as JSON would store them.
        refusal: How the error begins. It names the folder or file.
        defaults: For each setting, the value that does what releases without it did.
    """
    there, here = (as_stored({**(defaults or {}), **side}) for side in (stored, wanted))
    for name, digest in DIGEST_OF.items():
        if is_same_model(*((side.get(name), side.get(digest)) for side in (there, here))):
            for side in (there, here):
                side[name] = side[digest] = None
    changes = [
        f"{name} is {there.get(name)!r:.200} there, but {here.get(name)!r:.200} here"
        for name in sorted(there | here)
        if there.get(name) != here.get(name)
    ]
    if changes:
        raise ValueError(
            f"{refusal}: {'; '.join(changes)}. Use the same settings to resume, or another folder."
        )


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they come back from JSON."""
    stored: dict[str, Any] = json.loads(json.dumps(settings))
    return stored
