"""Runs GRPO in a forked process whose hub client was imported before `HF_ENDPOINT` and `HF_HOME` were set."""

import importlib
import os
import runpy

import huggingface_hub.constants
import huggingface_hub.hf_api

importlib.reload(huggingface_hub.constants)
huggingface_hub.hf_api.api.endpoint = os.environ["HF_ENDPOINT"]
runpy.run_module("megarl.recipes.grpo", run_name="__main__")
