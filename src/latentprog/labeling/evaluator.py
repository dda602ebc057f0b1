"""Evaluating patches in sandboxes, so that each distinct program of a task is tested once."""

import dataclasses
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from latentprog.labeling.cache import Cache, key_of
from latentprog.labeling.environments import EnvironmentChoice
from latentprog.labeling.evaluation import Evaluation, Observation, judge, observe
from latentprog.labeling.oracle import Oracle, Role, touches_oracle
from latentprog.labeling.patches import Change, apply_patch, tree_id, undo
from latentprog.labeling.pool import WorkspacePool, machine_faults
from latentprog.labeling.scratch import Scratch
from latentprog.labeling.syntax import parser_for, well_formed
from latentprog.labeling.tasks import Task
from latentprog.labeling.workspace import Workspace, WorkspaceError
from latentprog.trajectories import E0_STEP, PROPERTIES, ProgramVersion


@dataclass(frozen=True)
class Edit:
    """What a patch does to a task.

    Attributes:
        trees: The key of its tree once the oracle is put back. If some files are `doubtful`, a
            second key follows, of the tree with those put back too.
    """

    trees: tuple[str, ...]
    doubtful: tuple[str, ...] = ()
    parses: bool | None = None
    touches_oracle: bool | None = False


class Evaluator:
    """Sandboxes and a cache, for any number of threads. A pickled copy starts its own sandboxes."""

    def __init__(self, cache: Path | None, environment: EnvironmentChoice) -> None:
        self.cache, self._environment = cache, environment
        self._scratch = None if cache else Scratch()
        folder = self._scratch.path if self._scratch else cache
        assert folder
        self.pool = WorkspacePool(environment)
        self._edits = Cache(folder, "edits", Edit)
        self._settled = Cache(folder, "trees", Observation)
        # What may be the set-up's fault is not stored, so that the next labeler tries again.
        self._unsettled: dict[str, Observation] = {}
        self._locks: dict[str, threading.Lock] = {}

    def evaluate(self, task: Task, patch: str) -> tuple[Evaluation, int]:
        """What the task's e0 does with a patch, and how many test runs it took to find out."""
        tested: list[str] = []
        try:
            with machine_faults():
                e0 = self._e0(task, tested)
                if e0.objection:
                    return Evaluation(error=e0.objection, output=e0.output), len(tested)
                edit = self._edit(task, patch, e0, tested)
        except WorkspaceError as error:
            return Evaluation(error=str(error)), len(tested)
        observed = [seen for tree in edit.trees if (seen := self._known(tree))]
        verdicts = [judge(task, seen, e0) for seen in observed]
        verdict = verdicts[-1]
        if edit.doubtful and _disagree(verdicts[0], verdict, judge(task, e0, e0)):
            reason = (
                f"The tests' verdict turns on the edit to {', '.join(edit.doubtful[:5])}, which "
                "may change the tests and not the program. List the tests' files in `test_files`."
            )
            verdict = Evaluation(error=reason, output=verdicts[0].output)
        formed = observed[0].well_formed if task.build_command else edit.parses
        verdict = dataclasses.replace(
            verdict, well_formed=formed, touches_oracle=edit.touches_oracle
        )
        return verdict, len(tested)

    def close(self) -> None:
        self.pool.close()
        if self._scratch:
            self._scratch.remove()

    def _e0(self, task: Task, tested: list[str]) -> Observation:
        tree = self._tree(task, [])
        with self._lock(tree):
            if known := self._known(tree):
                return known
            with self.pool.borrow(task) as workspace:
                return self._observe(workspace, tree, None, tested)

    def _edit(self, task: Task, patch: str, e0: Observation, tested: list[str]) -> Edit:
        """Sort a patch's changes, and test those of its trees that no patch has led to before."""
        if not patch.strip():
            return Edit((self._tree(task, []),), parses=well_formed([], e0.broken))
        key = key_of(self.pool.key(task), "patch", patch, e0.error is None)
        with self._lock(key):
            if (edit := self._edits.get(key)) and all(map(self._known, edit.trees)):
                return edit
            with self.pool.borrow(task) as workspace:
                changes = apply_patch(workspace, patch)
                oracle = Oracle(workspace, changes, e0.tests)
                roles = {change: oracle.role(change) for change in changes}
                kept = [c for c in changes if roles[c] not in (Role.ORACLE, Role.OWN_TEST)]
                certain = [change for change in kept if roles[change] is Role.PROGRAM]
                programs = [kept] if kept == certain else [kept, certain]
                edit = Edit(
                    tuple(self._tree(task, program) for program in programs),
                    tuple(change.path for change in kept if roles[change] is not Role.PROGRAM),
                    well_formed(changes, e0.broken, parser_for(workspace)),
                    touches_oracle(set(roles.values())),
                )
                is_used = False
                for tree, program in zip(edit.trees, programs, strict=True):
                    with self._lock(tree):
                        if self._known(tree):
                            continue
                        if is_used:
                            workspace.reset()
                            apply_patch(workspace, patch)
                        undo(workspace, sorted(set(changes) - set(program), key=lambda c: c.path))
                        self._observe(workspace, tree, e0, tested)
                        is_used = True
            self._edits.put(key, edit)
            return edit

    def _observe(
        self, workspace: Workspace, tree: str, e0: Observation | None, tested: list[str]
    ) -> Observation:
        tested.append(tree)
        observed = observe(workspace, e0)
        is_explained = observed.error is None or (e0 is not None and e0.error is None)
        if is_explained and not observed.objection:
            self._settled.put(tree, observed)
        else:
            self._unsettled[tree] = observed
        return observed

    def _tree(self, task: Task, changes: Iterable[Change]) -> str:
        return key_of(self.pool.key(task), "tree", tree_id(changes))

    def _known(self, tree: str) -> Observation | None:
        return self._unsettled.get(tree) or self._settled.get(tree)

    def _lock(self, key: str) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def __reduce__(self) -> tuple[object, ...]:
        return Evaluator, (self.cache, self._environment)


def _disagree(one: Evaluation, other: Evaluation, e0: Evaluation) -> bool:
    """Whether two verdicts would give a version different labels."""
    first, second = ProgramVersion(0, tests=one.tests), ProgramVersion(0, tests=other.tests)
    base = ProgramVersion(E0_STEP, tests=e0.tests)
    return any(label(first, base) != label(second, base) for label in PROPERTIES.values())
