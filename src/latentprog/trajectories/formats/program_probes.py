"""The data set published with "Latent Programming Horizons", and its label files."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from latentprog.trajectories.formats._diffs import submitted_diff, versions_from_diffs
from latentprog.trajectories.formats._omitted import counts_omissions
from latentprog.trajectories.formats._parts import optional_text, small_fields
from latentprog.trajectories.formats.mini_swe_agent import v2_messages
from latentprog.trajectories.json_files import without_suffixes
from latentprog.trajectories.tokens import RecordedTokens, StepTokens
from latentprog.trajectories.trajectory import Trajectory
from latentprog.trajectories.versions import E0_STEP, ProgramVersion, TestResults

NAME = "program-probes"

_SCHEMA = "program-probes.agent_trajectory.v2"
_LABEL_SUFFIXES = ("_labels.json", "_labels.json.gz")
_RESTORES_FILES = re.compile(r"\bgit\b[^;&|\n]*\b(apply|checkout|reset|restore|stash)\b")


def matches(data: Any) -> bool:
    return isinstance(data, dict) and (
        str(data.get("schema_version")).startswith(NAME)
        or {"messages", "metadata", "tokenization"} <= data.keys()
    )


def is_label_file(name: str) -> bool:
    return name.endswith(_LABEL_SUFFIXES)


def label_file(path: Path) -> Path | None:
    """A run's labels, in the folder "labels" or beside it. A run may have none."""
    stem = without_suffixes(path.name)
    folders = (path.parent / "labels", path.parent)
    candidates = (folder / f"{stem}{suffix}" for folder in folders for suffix in _LABEL_SUFFIXES)
    return next((candidate for candidate in candidates if candidate.exists()), None)


@counts_omissions
def to_trajectory(
    data: dict[str, Any], labels: dict[str, Any] | None = None, *, id: str
) -> Trajectory:
    """The run, with its diffs and test results as versions, and its outcome as `resolved`."""
    if data.get("schema_version", _SCHEMA) != _SCHEMA:
        raise ValueError(f"its schema is {data['schema_version']!r}; latentprog reads {_SCHEMA!r}")
    metadata = data["metadata"]
    task_id = metadata.get("instance_id")
    if labels is not None and labels["instance_id"] != task_id:
        raise ValueError(f"it is on task {task_id}, but its labels are on {labels['instance_id']}")
    model, result = data.get("model") or {}, data.get("result") or {}
    return Trajectory(
        id,
        task_id=task_id,
        messages=v2_messages(data["messages"]),
        tokens=_tokens(data, model.get("tokenizer_name")),
        versions=_versions(data.get("command_history") or [], labels["edits"] if labels else []),
        labels={"resolved": metadata.get("outcome")},
        submission=submitted_diff(result.get("submission")),
        exit_status=optional_text(result.get("exit_status")),
        model=(metadata.get("run_config") or {}).get("model_id") or model.get("served_name"),
        metadata=small_fields(
            {key: metadata.get(key) for key in ("repo", "base_commit", "run_idx")}
        )
        | {"format": NAME},
    )


def _tokens(data: dict[str, Any], tokenizer: str | None) -> RecordedTokens | None:
    """Each step's segment as its reply. A step that has no segment gets no tokens."""
    tokenization = data.get("tokenization") or {}
    bounds = {
        segment["message_idx"]: (segment["start_token"], segment["end_token"])
        for segment in tokenization.get("segments") or ()
        if segment["start_token"] is not None and segment["end_token"] != segment["start_token"]
    }
    if not bounds:
        return None
    ids, used, steps = tokenization["token_ids"], 0, []
    for index, message in enumerate(data["messages"]):
        if message["role"] == "assistant":
            start, end = bounds.get(index, (used, used))
            if not used <= start <= end <= len(ids):
                raise ValueError(
                    f"the segment [{start}, {end}) of message {index} is out of order, or outside "
                    f"the {len(ids)} token ids"
                )
            steps.append(StepTokens(used, ids[used:start], ids[start:end]))
            used = end
    return RecordedTokens(tuple(steps), tokenizer, source="rendered")


def _versions(history: list[dict[str, Any]], edits: list[dict[str, Any]]) -> list[ProgramVersion]:
    """A version at each change of the diff. The authors evaluated only some of those changes."""
    diffs = [entry.get("diff") for entry in history]
    patches = {version.step: version.patch for version in versions_from_diffs(diffs)}
    evaluated = {edit["cmd_idx"]: edit for edit in edits}
    versions = []
    by_patch: dict[str | None, ProgramVersion] = {}
    for step in sorted(patches.keys() | evaluated.keys()):
        patch = diffs[step] if 0 <= step < len(diffs) else patches.get(step)
        if step in evaluated:
            version = by_patch[patch] = _evaluated(step, patch, evaluated[step])
        elif (
            patch == "" and step != E0_STEP and not _RESTORES_FILES.search(history[step]["command"])
        ):
            version = ProgramVersion(step, error="The diff is empty: its capture may have failed.")
        elif patch in by_patch:
            version = dataclasses.replace(by_patch[patch], step=step)
        else:
            version = ProgramVersion(step, patch)
        versions.append(version)
    return versions


def _evaluated(step: int, patch: str | None, edit: dict[str, Any]) -> ProgramVersion:
    if edit.get("apply_error"):
        return ProgramVersion(step, patch, error="The patch did not apply.")
    tests = None
    if results := edit.get("test_results"):
        # "error" also holds skipped tests. One that is there at e0 too cancels out.
        failed = (*(results.get("failed") or ()), *(results.get("error") or ()))
        tests = TestResults(tuple(results.get("passed") or ()), failed, (), results.get("resolved"))
    return ProgramVersion(step, patch, edit.get("compiles"), tests)
