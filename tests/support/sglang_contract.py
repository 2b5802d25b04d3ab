"""For SGLang's interpreter: reads our flags and requests as a server would, without starting one.

Both input and output are one JSON object. The output says what SGLang made of each item.
"""

import base64
import io
import json
import sys
from types import ModuleType
from unittest.mock import patch
from urllib.parse import parse_qs, urlsplit

sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")

from sglang.srt.arg_groups import cuda_graph_hook, memory_hook  # noqa: E402
from sglang.srt.arg_groups.model_override_base import resolving_view  # noqa: E402
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES  # noqa: E402
from sglang.srt.entrypoints.api_contract import generate_contract_error  # noqa: E402
from sglang.srt.entrypoints.http_server import app  # noqa: E402
from sglang.srt.environ import envs  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402
from sglang.srt.utils.serialization import SafeUnpickler  # noqa: E402


def settings(arguments):
    """Each flag's value, found under the flag's own name, since argparse also takes abbreviations."""
    try:
        parsed = prepare_server_args(arguments)
    except SystemExit:
        return None
    names = (argument.removeprefix("--").partition("=")[0] for argument in arguments)
    fields = {"fp8-gemm-backend": "fp8_gemm_runner_backend"}
    return {name: getattr(parsed, fields.get(name, name.replace("-", "_")), None) for name in names}


def largest_graph(arguments):
    """The largest batch that it would decode as a CUDA graph on an 80 GB GPU."""
    parsed = prepare_server_args([*arguments, "--device=cuda"])
    with patch.object(memory_hook, "get_device_memory_capacity", return_value=80 * 1024):
        cuda_graph_hook.parse_cuda_graph_config(parsed)
        memory_hook.handle_gpu_memory_settings(parsed)
    return max(resolving_view(parsed).cuda_graph_config.decode.bs)


def objection(method, target, body):
    """A server passes over unknown names in silence, so they count too."""
    url = urlsplit(target)
    route = next((r for r in app.routes if getattr(r, "path", "") == url.path and method in r.methods), None)
    if route is None:
        return "no such route"
    unknown = parse_qs(url.query).keys() - {field.name for field in route.dependant.query_params}
    parsed = None
    if route.body_field:
        parsed, errors = route.body_field.validate(body, {}, loc=("body",))
        if errors:
            return str(errors)
    body = body or {}
    unknown |= {name for name in body if not hasattr(parsed, name)}
    unknown |= set(body.get("tags", ())) - set(GPU_MEMORY_ALL_TYPES)
    if unknown:
        return f"unknown: {sorted(unknown)}"
    return generation_objection(body) if url.path == "/generate" else None


def generation_objection(body):
    try:
        sampling = SamplingParams(**body["sampling_params"])
        sampling.normalize(None)  # our servers have no tokenizer
        sampling.verify(vocab_size=101)
    except (TypeError, ValueError) as error:
        return str(error)
    return generate_contract_error(body)


def unpickling_objection(text):
    try:
        SafeUnpickler(io.BytesIO(base64.b64decode(text))).load()
    except RuntimeError as error:
        return str(error)
    return None


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    answers = {
        "commands": {name: settings(arguments) for name, arguments in asked["commands"].items()},
        "graphs": {name: largest_graph(arguments) for name, arguments in asked["graphs"].items()},
        "requests": {name: [objection(*each) for each in sent] for name, sent in asked["requests"].items()},
        "pickles": {name: unpickling_objection(text) for name, text in asked["pickles"].items()},
        "variables": {name: hasattr(envs, name) for name in asked["variables"]},
    }
    print(json.dumps(answers))
