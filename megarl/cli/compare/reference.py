"""The model as transformers loads and runs it, on one rank. It shares no layer and no loader with megarl."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil
import torch
import transformers
from torch import Tensor

from megarl.columns import SAMPLING_SUPPORT
from megarl.models.pretrained import Pretrained
from megarl.models.table import parameter_count
from megarl.samples import Floats, Integers, Sample
from megarl.vision.base import TransformersVision
from megarl.vision.files import pixels_of

_USABLE_MEMORY = 0.6  # of what is free; the rest is for activations
_MAX_PARAMETERS_ON_CPU = 15e9  # a larger model would keep the other ranks waiting for too long
_LOGITS_AT_ONCE = 1 << 28


class Reference:
    """A checkpoint in transformers, in fp32 if that fits, and on the rank's device if that has room."""

    def __init__(self, source: Pretrained, dtype: torch.dtype, device: torch.device) -> None:
        """Raises `MemoryError` if the model fits nowhere, and whatever transformers raises."""
        self._source = source
        self.dtype, self.device = _where_it_fits(parameter_count(source.architecture), dtype, device)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        has_tower = "vision_config" in source.raw_config
        auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        self._model: Any = auto.from_pretrained(
            source.folder, dtype=self.dtype, trust_remote_code=False, experts_implementation="eager"
        )
        if source.adapter and source.adapter.folder:  # a new adapter changes nothing
            self._model.load_adapter(str(source.adapter.folder))
        self._model.to(self.device).eval()
        modules: list[Any] = list(self._model.modules())
        for module in modules:
            if hasattr(module, "time_step_limit"):  # transformers 5.19 takes Mamba-2's time_step_min for it
                module.time_step_limit = tuple(self._model.config.time_step_limit)
        if source.vision:  # it takes each placeholder for an image, so images get an id beyond the vocabulary
            self._image_id = source.architecture.vocab
            self._model.config.image_token_id = self._model.model.image_token_id = self._image_id
            embedding = self._model.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda _, given: given[0].clamp(max=self._image_id - 1))

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperatures: Sequence[float]) -> Floats:
        """[tokens] Normalised over each token's sampling support, if it has one."""
        result, at_once = [], _LOGITS_AT_ONCE // self._source.architecture.vocab
        for sample, temperature in zip(samples, temperatures, strict=True):
            inputs, positions = self._inputs(sample), torch.tensor(np.flatnonzero(sample.trained))
            supports = iter(sample.columns.get(SAMPLING_SUPPORT, SAMPLING_SUPPORT.zeros(len(positions))))
            for chunk in positions.split(at_once):
                logits = self._model(**inputs, logits_to_keep=chunk.to(self.device)).logits[0]
                for row, label in zip(
                    logits.float().cpu() / temperature, sample.labels[chunk.numpy()], strict=True
                ):
                    support = next(supports).tolist()
                    result.append(float(row[label] - (row[support] if support else row).logsumexp(0)))
        return np.array(result)

    @torch.no_grad()
    def hidden_states(self, sample: Sample, positions: Integers) -> Floats:
        """[layers + 1, positions, hidden] The input of each layer, and the last layer's output."""
        trunk, states = self._model.get_decoder(), list[Tensor]()

        def record(module: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            states.append((given[0] if given else named["hidden_states"])[0, positions].float().cpu())

        with ExitStack() as hooks:
            for module in (*trunk.layers, getattr(trunk, self._source.architecture.final_norm_module)):
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
            self._model(**self._inputs(sample), logits_to_keep=1)
        return torch.stack(states).numpy()

    def _inputs(self, sample: Sample) -> dict[str, Any]:
        ids, inputs = np.array(sample.input_ids, np.int64), dict[str, Any]()
        if sample.images:
            vision = self._source.vision
            assert isinstance(vision, TransformersVision)
            pictures = [pixels_of(placed.image.read()) for placed in sample.images]
            inputs = dict(vision.processor([pictures], return_tensors="pt").to(self.device, self.dtype))
            for placed in sample.images:
                ids[placed.positions(sample.input_ids)] = self._image_id
        inputs["input_ids"] = torch.tensor(ids, device=self.device)[None]
        if sample.images and "mm_token_type_ids" in inspect.signature(self._model.forward).parameters:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self._image_id).int()
        return inputs | {"use_cache": False}


def _where_it_fits(
    parameters: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.dtype, torch.device]:
    on_host = psutil.virtual_memory().available  # the weights pass through the host in any case
    rooms = [(device, min(torch.cuda.mem_get_info(device)[0], on_host))] if device.type == "cuda" else []
    rooms += [(torch.device("cpu"), on_host)] if parameters <= _MAX_PARAMETERS_ON_CPU else []
    for place, free in rooms:
        for precision in (torch.float32, dtype):
            if parameters * precision.itemsize <= _USABLE_MEMORY * free:
                return precision, place
    raise MemoryError(f"{parameters:,} parameters are too many for one process here")
