"""What an agent may do in a step, and what it is told."""

import shlex
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from latentprog.agents.mini import builtin_config_dir, get_config_from_spec
from latentprog.labeling import Task, Workspace, WorkspaceError
from latentprog.labeling.sources import check_relative


@dataclass(frozen=True, kw_only=True)
class Shell:
    """mini-swe-agent's usual action: a shell command, until the model submits.

    The templates are Jinja. Each is by default the one that mini-swe-agent ships, in `mini.yaml`
    for a model that calls tools and in `mini_textbased.yaml` for one that writes fenced commands.

    Attributes:
        system_template: The system message.
        instance_template: The first user message. `{{task}}` is the task's prompt.
        observation_template: The answer to a command, from `output.output`, `output.returncode`
            and `output.exception_info`.
    """

    system_template: str | None = None
    instance_template: str | None = None
    observation_template: str | None = None

    def templates(self, calls_tools: bool) -> dict[str, str]:
        """Settings for the agent and the model, under mini-swe-agent's names."""
        own = {name: text for name, text in vars(self).items() if text is not None}
        return _shipped_templates("mini.yaml" if calls_tools else "mini_textbased.yaml") | own

    def variables(self, workspace: Workspace) -> dict[str, Any]:
        """What the templates may use besides the task's prompt."""
        return {}

    def command(self, action: str, task: Task) -> str:
        """The shell command that carries out what the model wrote."""
        return action


@dataclass(frozen=True)
class Rewrite:
    """For models too small to drive a shell: each reply rewrites one short file.

    The reply's first code block, closed or not, replaces the file. Then the task's test command
    runs, and its output is the observation. There is no way to submit, so every run takes all its
    steps and a run's length says nothing about its outcome.

    Attributes:
        path: The file, which typically holds one function.
        system_template: The system message, in Jinja like the others.
        instance_template: The first user message. `{{source}}` is the file's text at e0.
        observation_template: The answer to a rewrite; `output.output` is what the tests printed.
    """

    path: str = "solution.py"
    _: KW_ONLY
    system_template: str = "You fix Python code."
    instance_template: str = "```python\n{{source}}```\n{{task}}"
    observation_template: str = (
        "{{(output.exception_info or output.output[-2000:]) | trim}} Try a different way."
    )

    def __post_init__(self) -> None:
        check_relative(self.path)

    def templates(self, calls_tools: bool) -> dict[str, str]:
        """Settings for the agent and the model, under mini-swe-agent's names."""
        if calls_tools:
            raise ValueError(
                "Rewrite reads code from the text of a reply, but this model answers with tool "
                "calls. Use a LocalModel, or a text model such as LitellmTextbasedModel."
            )
        return {
            "system_template": self.system_template,
            "instance_template": self.instance_template,
            "observation_template": self.observation_template,
            "action_regex": r"\A.*?```[^\n]*\n(.*?)(?:```|\Z)",
            "format_error_template": "Reply with the whole file in a code block.",
        }

    def variables(self, workspace: Workspace) -> dict[str, Any]:
        """What the templates may use besides the task's prompt."""
        try:
            return {"source": workspace.script(f"cat -- {shlex.quote(self.path)}").decode()}
        except (WorkspaceError, UnicodeDecodeError) as error:
            raise ValueError(
                f"Task {workspace.task.id!r} has no text file {self.path!r} to rewrite: {error}"
            ) from error

    def command(self, action: str, task: Task) -> str:
        """The shell command that carries out what the model wrote."""
        write = f"printf '%s\\n' {shlex.quote(action)} > {shlex.quote(self.path)}"
        return f"{write}\nexport REPORT=/tmp/report\n{task.test_command}"


Actions = Shell | Rewrite


@cache
def _shipped_templates(file: str) -> dict[str, str]:
    config = get_config_from_spec(builtin_config_dir / file)
    settings = config["agent"] | config["model"]
    return {name: text for name, text in settings.items() if name.endswith("_template")}
