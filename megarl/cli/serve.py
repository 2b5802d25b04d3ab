"""`megarl serve`: the agents' endpoint alone, for a trained model or any other."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from megarl.agents.served import ServedModel
from megarl.agents.server import EndpointServer
from megarl.chat.template import Chat
from megarl.checkpoints.folders import find_checkpoint
from megarl.checkpoints.state import ADAPTER_FILE, STATE_FILE
from megarl.concurrency import run_to_end, wait_for
from megarl.config import Config
from megarl.config.loading import merge_arguments
from megarl.config.validation import validate_each_key
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_job, world_size
from megarl.engines.protocol import Engine, Sampling
from megarl.engines.stopping import StopStrings
from megarl.envs.tools import ToolEnv
from megarl.errors import UserError
from megarl.generation.engine_choice import make_engine
from megarl.models.adapter import PEFT_CONFIG
from megarl.models.pretrained import Pretrained
from megarl.rollout.runner import EpisodeSettings
from megarl.tracking.timing import Stopwatch
from megarl.trainer.inputs import chat_of, grammars_of, open_source
from megarl.trainer.resolve import resolve
from megarl.vision.loading import ImageStore

KEY_VARIABLE = "MEGARL_API_KEY"
# The run's settings that shape a prompt or a reply. Those of the machine are chosen anew.
_INHERITED = {
    "model": ("vision",),
    "data": ("chat_template", "chat_template_kwargs", "system_prompt", "prompt_template", "image_kwargs"),
    "rollout": ("temperature", "top_p", "top_k", "stop", "max_new_tokens", "max_context"),
}


def serve(target: str, settings: Sequence[str], port: int) -> None:
    """Serves until it is interrupted."""
    if world_size() > 1:
        raise UserError("megarl serve uses one device. For more, give the run's hf/ to SGLang itself")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="megarl-serve-"))
        config = merge_arguments([_settings_of(target), *settings, {"run.dir": scratch, "train.steps": 0}])
        validate_each_key(config)
        source = open_source(config)
        config.data.max_prompt_tokens = (config.rollout.max_context or source.architecture.context) - 1
        if (template := config.data.prompt_template) and "{prompt}" not in template:
            problem = f"the run's data.prompt_template has no {{prompt}}: {template!r}"
            raise UserError(f"{problem}. Give one that has, or null to have clients send whole prompts")
        config = resolve(config, source, 1, torch.cuda.is_available())
        assert config.rollout.max_context
        images = stack.enter_context(closing(ImageStore(source.vision, source.why_blind)))
        server = EndpointServer("127.0.0.1", config.rollout.max_context, images, port)
        stack.callback(lambda: wait_for(server.close()))
        try:
            tools = ToolEnv(config.env.args["tools"]).tools if config.env.args.get("tools") else []
        except UserError as error:
            raise UserError(
                f"{error}. Or add env.args.tools=null, and have clients send the tools"
            ) from error
        engine, chat = _start_engine(config, source, stack), chat_of(config, source)

        async def answer_requests() -> None:
            episodes = _episode_settings(config, source, chat)
            model, key = (
                ServedModel(engine, chat, episodes, config.data, tools),
                os.getenv(KEY_VARIABLE),
            )
            async with server.serving(model, 0, key) as endpoint:
                shown = f"the key in {KEY_VARIABLE}" if key else f"the key {endpoint.api_key}"
                ready = f"Serving {target} at {endpoint.base_url} with {shown} until Ctrl-C."
                asyncio.get_running_loop().call_soon(
                    partial(print, ready, flush=True)
                )  # once signals are handled
                await _until_stopped(model.failure)
            await server.close()  # before the engine, which its last requests still use

        run_to_end(answer_requests())


async def _until_stopped(failure: asyncio.Future[BaseException]) -> None:
    """Returns at SIGINT or SIGTERM, which would otherwise raise in the middle of some request."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    failure.add_done_callback(lambda _: stop.set())
    await stop.wait()
    loop.remove_signal_handler(signal.SIGINT)
    if failure.done():
        raise failure.result()


def _settings_of(target: str) -> dict[str, Any]:
    """For a run, or its model, adapter or checkpoint, the run's settings. For any other model, its path."""
    path = Path(target).expanduser().absolute()
    run = next((folder for folder in (path, *path.parents[:2]) if (folder / "versions.json").is_file()), None)
    if not (run and (run / "config.yaml").is_file() and path.exists()):
        return {"model.path": target}
    saved = yaml.safe_load((run / "config.yaml").read_bytes())
    settings = {
        f"{section}.{key}": saved[section][key]
        for section, keys in _INHERITED.items()
        for key in keys
        if key in saved[section]
    }
    settings["run.init_from"] = str(run)  # where a copy of a pruned checkpoint may be
    if saved["env"]["cls"] == "tools":
        settings["env.args.tools"] = saved["env"]["args"]["tools"]
    if path == run and (run / "status").read_text().strip() == "finished" and (run / "hf").is_dir():
        path = run / "adapter" if (run / "adapter").is_dir() else run / "hf"
    elif path == run or (path / STATE_FILE).is_file():
        path = find_checkpoint(path)
    if (path / ADAPTER_FILE).is_file() or (path / PEFT_CONFIG).is_file():
        return settings | {"model.path": saved["model"]["path"], "lora.path": str(path)}
    return settings | {"model.path": str(path)}


def _start_engine(config: Config, source: Pretrained, stack: ExitStack) -> Engine:
    """The engine gets its weights from an actor, as in a run."""
    from megarl.generation.hosts import ColocatedHost  # these two load Megatron
    from megarl.workers.actor import Actor

    job = stack.enter_context(open_job(1))
    mesh, replicas = job.trainers(Layout()), job.replicas(range(1), 1)
    assert mesh and replicas and config.rollout.max_context
    actor = Actor(source, config.model, config.train, mesh)
    largest_image = min(source.vision.most_tokens, config.rollout.max_context) if source.vision else 0
    engine = stack.enter_context(
        closing(make_engine(config, source, replicas, largest_image, is_served=True))
    )
    host = ColocatedHost(engine, actor, [], config.rollout, Stopwatch())
    host.start()
    stack.enter_context(host.serving(0, actor.revision))
    return engine


def _episode_settings(config: Config, source: Pretrained, chat: Chat) -> EpisodeSettings:
    rollout = config.rollout
    assert rollout.max_context
    return EpisodeSettings(
        group_size=1,
        sampling=Sampling(rollout.temperature, rollout.top_p, rollout.largest_support),
        max_new_tokens=rollout.max_new_tokens,
        max_prompt_tokens=rollout.max_context - 1,
        max_context=rollout.max_context,
        vocab=source.architecture.vocab,
        max_turns=sys.maxsize,
        grammars=grammars_of(source),
        is_trained=False,
        stop=StopStrings(rollout.stop, chat) if rollout.stop else None,
    )
