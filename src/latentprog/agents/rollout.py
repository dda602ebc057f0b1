"""One run: mini-swe-agent's loop, with the versions and token ids that it would not keep."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from latentprog.agents.actions import Actions
from latentprog.agents.conversation import Conversation, ConversationConfig
from latentprog.agents.environment import SnapshottingEnvironment
from latentprog.agents.local_model import LocalModel
from latentprog.agents.mini import ChatMessage, DefaultAgent, end_of_run
from latentprog.agents.served import ServedRun
from latentprog.labeling import Workspace
from latentprog.labeling.mini import Submitted
from latentprog.trajectories import Trajectory
from latentprog.trajectories.formats.mini_swe_agent import to_trajectory

StepCallback = Callable[[Trajectory], str | None]
"""Gets the run so far after each step, and may add to `run.metadata`.

It returns None to go on, or an exit status to end the run with.
"""


class Rollout(DefaultAgent):
    """An agent that makes one run in a workspace."""

    env: SnapshottingEnvironment

    def __init__(
        self,
        run_id: str,
        model: Any,
        workspace: Workspace,
        actions: Actions,
        calls_tools: bool,
        metadata: dict[str, Any],
        on_step: StepCallback | None,
        **limits: Any,
    ) -> None:
        templates = actions.templates(calls_tools)
        super().__init__(
            _model_for_run(model, run_id, templates, calls_tools),
            SnapshottingEnvironment(workspace),
            system_template=templates["system_template"],
            instance_template=templates["instance_template"],
            **limits,
        )
        self._served = None if isinstance(model, LocalModel) else ServedRun(self.model, run_id)
        self._id = run_id
        self._workspace = workspace
        self._actions = actions
        self._metadata = copy.deepcopy(metadata)
        self._on_step = on_step
        self._n_steps = 0

    def complete(self) -> Trajectory:
        """Run until the model submits, a limit is reached or the callback says so."""
        self.run(self._workspace.task.prompt, **self._actions.variables(self._workspace))
        return self._trajectory()

    def query(self) -> ChatMessage:
        try:
            message: ChatMessage = super().query()
        except Exception as error:
            # A server's refusal is an outcome of the run; a resumed job would only meet it again.
            if type(error).__name__ == "ContextWindowExceededError":
                raise end_of_run("ContextWindowExceeded") from error
            raise
        if self._served:
            self._served.keep(message)
        self.env.step = self._n_steps
        self._n_steps += 1
        task = self._workspace.task
        # Kept in the message, so that the stored run names commands that can be replayed.
        actions = [
            action | {"command": self._actions.command(action["command"], task)}
            for action in message["extra"]["actions"]
        ]
        self.messages[-1] = message | {"extra": message["extra"] | {"actions": actions}}
        return self.messages[-1]

    def execute_actions(self, message: ChatMessage) -> list[ChatMessage]:
        try:
            observations: list[ChatMessage] = super().execute_actions(message)
        except Submitted:
            self._report_step()
            raise
        if status := self._report_step():
            raise end_of_run(status)
        return observations

    def save(self, path: Path | None, *extra_dicts: dict[str, Any]) -> dict[str, Any]:
        """The loop calls this after every step; the run is stored once, when it is complete."""
        return {}

    def _report_step(self) -> str | None:
        if self._on_step is None:
            return None
        run = self._trajectory()
        status = self._on_step(run)
        if not isinstance(status, str | None):
            raise TypeError(
                f"on_step must return None to go on, or an exit status such as 'Stopped' to end "
                f"the run, not {status!r}."
            )
        self._metadata = run.metadata
        return status

    def _trajectory(self) -> Trajectory:
        run = to_trajectory(self.serialize(), id=self._id, task_id=self._workspace.task.id)
        run = run.replace(versions=self.env.versions, metadata=self._metadata)
        if self._served:
            return run.replace(tokens=self._served.log.tokens)
        conversation = cast(Conversation, self.model)
        return run.replace(tokens=conversation.tokens, tools=conversation.tools)


def _model_for_run(model: Any, run_id: str, templates: dict[str, str], calls_tools: bool) -> Any:
    if isinstance(model, LocalModel):
        config = ConversationConfig(model_name=model.name, **templates)
        return Conversation(model, run_id, config, calls_tools)
    # What the user set on their model outranks our templates. Their object stays as it is.
    unset = type(model.config).model_fields.keys() - model.config.model_fields_set
    own = copy.copy(model)
    own.config = model.config.model_copy(
        update={name: templates[name] for name in unset & templates.keys()}
    )
    return own
