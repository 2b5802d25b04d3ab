"""A model's vision tower and image processor as the core sees them. `vision/` has the families."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megarl.images import Image
from megarl.models.entries import Shape
from megarl.samples import SampleIndex

_CACHE_BYTES = 1 << 30  # of host memory, for the features of the images that a process encoded last
TRUNK = "model."  # a tower's parameter has its checkpoint name, without this prefix

ReadTensor = Callable[[str, Shape, torch.dtype], Tensor]


class Tower(torch.nn.Module, ABC):
    """transformers' vision tower and projector, whole on one rank."""

    @abstractmethod
    def forward(self, image: Image) -> Tensor:
        """The image's features [tokens, levels, hidden].

        Level 0 replaces the placeholders' embeddings, and level `n` is added to the output of layer `n - 1`.
        """

    @abstractmethod
    def recompute_layers(self) -> None:
        """Makes the backward pass recompute each layer, as `train.recompute` does."""


class Vision(ABC):
    """A model's image input. It is the model's `ImageLayout`, and builds its tower."""

    placeholder: str
    placeholder_id: int
    mark: str
    levels: int = 1  # more with Qwen3-VL's DeepStack
    rope_axes: tuple[int, ...] = ()  # for each rope frequency, the axis whose position turns it
    has_sglang: bool = False

    def __init__(self, read_tensor: ReadTensor) -> None:
        self._read_tensor = read_tensor
        self._frozen: dict[tuple[torch.dtype, torch.device], Encoder] = {}

    @abstractmethod
    def expansion(self, image: Image) -> str: ...

    @abstractmethod
    def tokens(self, image: Image) -> int: ...

    def grid(self, image: Image) -> tuple[int, int] | None:
        return None

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """The tokens of the largest image that the processor leaves."""

    @abstractmethod
    def open_image(self, path: str) -> Image:
        """Reads and checks an image file. Raises `Unreadable`."""

    @abstractmethod
    def build_tower(self, dtype: torch.dtype, device: torch.device) -> Tower:
        """A tower with uninitialised weights."""

    @abstractmethod
    def products(self, tokens: int) -> float:
        """The multiplications in the tower's forward pass, for one image of so many tokens."""

    @abstractmethod
    def activations(self, tokens: int, keeps_layers: bool) -> float:
        """The peak number of elements in a pass over one image. `keeps_layers` is for a backward pass."""

    def sglang_files(self, text_config: Mapping[str, Any], placeholder_id: int) -> dict[str, Any]:
        """The JSON files from which SGLang builds the whole model, by name. Only if it `has_sglang`."""
        raise NotImplementedError

    def sglang_url(self, image: Image) -> str:
        """A data URL from which SGLang gets exactly the trainer's pixels. Only if it `has_sglang`."""
        raise NotImplementedError

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The tower's tensors, by their names in the checkpoint."""
        tower = self.build_tower(torch.float32, torch.device("meta"))
        return {TRUNK + name: tuple(parameter.shape) for name, parameter in tower.named_parameters()}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def stored_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The frozen tower's tensors, read from the checkpoint one at a time."""
        return ((name, self._read_tensor(name, shape, dtype)) for name, shape in self.shapes.items())

    def frozen(self, dtype: torch.dtype, device: torch.device) -> "Encoder":
        """The one encoder that all of this process's models and its local engine share."""

        def load() -> Tower:
            tower = self.build_tower(dtype, torch.device("cpu")).requires_grad_(False)
            for name, tensor in self.stored_weights(dtype):
                tower.get_parameter(name.removeprefix(TRUNK)).copy_(tensor)
            return tower

        return self._frozen.setdefault((dtype, device), Encoder(load, device))


class Encoder:
    """Runs a tower without gradients, and keeps the features in host memory.

    A frozen tower is loaded for the first image. It is on the device only while it encodes, because a
    colocated engine takes the device's memory in turns with the trainer.
    """

    def __init__(self, load: Callable[[], Tower], device: torch.device) -> None:
        self._load, self._device = load, device
        self._recent: OrderedDict[str, Tensor] = OrderedDict()  # by the image's name
        self._recent_bytes = 0
        # What this rank needs for a rollout, by the image's name. It lasts as long as the rollout does.
        self.by_rollout: WeakKeyDictionary[SampleIndex, dict[str, Tensor]] = WeakKeyDictionary()
        self.encoded = 0  # images, for the metric that resets it

    @cached_property
    def _tower(self) -> Tower:
        return self._load()

    def cached(self, name: str) -> Tensor | None:
        if name in self._recent:
            self._recent.move_to_end(name)
        return self._recent.get(name)

    @contextmanager
    def encoding(self) -> Iterator[Callable[[Image], Tensor]]:
        """Yields a function that gives an image's features on the host, from the cache if it can."""
        on_host: dict[Tensor, Tensor] = {}

        @torch.no_grad()
        def features_of(image: Image) -> Tensor:
            if (features := self.cached(image.name)) is not None:
                return features
            for tensor in chain(self._tower.parameters(), self._tower.buffers()):
                if tensor.device.type != self._device.type:
                    on_host[tensor], tensor.data = tensor.data, tensor.data.to(self._device)
            self.encoded += 1
            return self._remember(image.name, self._tower(image).cpu())

        try:
            yield features_of
        finally:
            for tensor, data in on_host.items():
                tensor.data = data

    def clear(self) -> None:
        """Forgets all features, because the tower's weights have changed."""
        self._recent.clear()
        self.by_rollout.clear()
        self._recent_bytes = 0

    def _remember(self, name: str, features: Tensor) -> Tensor:
        self._recent[name] = features
        self._recent_bytes += features.nbytes
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
        return features
