"""An agent as that library's users write one. The model's commands run in a throwaway folder."""

import json
import sys
import tempfile

import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

settings = yaml.safe_load((package_dir / "config/mini.yaml").read_text())["agent"] | {"step_limit": 2}
with tempfile.TemporaryDirectory() as folder:
    model = LitellmModel(model_name="openai/any", cost_tracking="ignore_errors")
    agent = DefaultAgent(model, LocalEnvironment(cwd=folder), **settings)
    print(agent.run(json.load(sys.stdin)["messages"][-1]["content"]))
