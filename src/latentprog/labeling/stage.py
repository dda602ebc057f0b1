"""Labelling: test each task's untouched tree, and then its versions."""

import dataclasses
import sys
from dataclasses import dataclass
from functools import partial

from latentprog.cluster import RayCluster
from latentprog.cluster.jobs import Failures
from latentprog.cluster.stage import Stage
from latentprog.labeling.evaluation import Evaluation
from latentprog.labeling.evaluator import Evaluator
from latentprog.labeling.tasks import Task


class Verdict:
    """An evaluation without its log, which shares test names with what may be 100,000 others."""

    def __init__(self, evaluation: Evaluation, test_runs: int) -> None:
        tests = evaluation.tests
        if tests:
            passed, failed = (tuple(map(sys.intern, own)) for own in (tests.passed, tests.failed))
            tests = dataclasses.replace(tests, passed=passed, failed=failed)
        self.evaluation = dataclasses.replace(evaluation, tests=tests, output="")
        self.test_runs = test_runs

    def __reduce__(self) -> tuple[object, ...]:
        return Verdict, (self.evaluation, self.test_runs)  # shares them again where it arrives


@dataclass
class LabelingStage(Stage):
    """An evaluator, and the tasks by id. Only a worker's own copy of the evaluator is closed."""

    evaluator: Evaluator
    tasks: dict[str, Task]
    is_copy: bool

    def run(
        self,
        jobs: dict[str, tuple[str, str]],
        threads: int,
        cluster: RayCluster | None,
        progress: bool,
    ) -> dict[str, Verdict]:
        """Evaluate each named pair of a task's id and a patch."""
        with (
            Failures() as failures,
            self.on_workers(
                cluster,
                most=len(self.tasks),
                threads=threads,
                writes=[self.evaluator.cache],
                progress=progress,
            ) as workers,
        ):
            groups = {name: task_id for name, (task_id, _) in jobs.items()}
            each = partial(workers.map, self.evaluate, groups=groups, failures=failures)
            # Every version is read against its e0, so workers would otherwise wait for it.
            verdicts = each({name: job for name, job in jobs.items() if not job[1]}, "Testing e0")
            working = {jobs[name][0] for name in verdicts}
            edited = {name: job for name, job in jobs.items() if job[1] and job[0] in working}
            return verdicts | each(edited, "Testing versions")

    def evaluate(self, job: tuple[str, str]) -> Verdict:
        task_id, patch = job
        return Verdict(*self.evaluator.evaluate(self.tasks[task_id], patch))

    def stop(self) -> None:
        if self.is_copy:
            self.evaluator.close()
