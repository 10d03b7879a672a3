"""The models, built from configurations with seeded random weights, so that nothing is downloaded.

A small model has the same operators in few and narrow layers, for the emulator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from benchmarks.gpu.rows import Row

Feed: TypeAlias = dict[str, NDArray[Any]]

_SMALL_BATCH = 3


@dataclass(frozen=True)
class Recipe:
    make_model: Callable[[bool], Any]  # given whether it is to be small
    make_feed: Callable[[int, bool, np.random.Generator], Feed]  # given the batch size, and likewise
    outputs: tuple[str, ...]


def _resnet50(small: bool) -> Any:
    sizes = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 1]} if small else {}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    # Untrained, each block would double the variance, until float16 overflowed.
    for name, parameter in model.named_parameters():
        if name.endswith(".layer.2.normalization.weight"):
            parameter.data *= 0.25
    return model


def _images(batch: int, small: bool, generator: np.random.Generator) -> Feed:
    side = 32 if small else 224
    # Pooling averages plain noise away, and then one image's answer would pass for another's.
    tints = generator.standard_normal((batch, 3, 1, 1), np.float32)
    return {"pixel_values": tints + generator.standard_normal((batch, 3, side, side), np.float32)}


def _bert(small: bool) -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.BertModel(transformers.BertConfig(**(sizes if small else {})))


def _tokens(batch: int, small: bool, generator: np.random.Generator) -> Feed:
    length = 16 if small else 128
    mask = np.ones((batch, length), np.int64)
    mask[-1, -length // 8 :] = 0  # with no padding at all, eager PyTorch alone would skip the mask
    return {
        "input_ids": generator.integers(1000, 30000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": generator.integers(0, 2, mask.shape) * mask,
    }


RECIPES = {
    "resnet50": Recipe(_resnet50, _images, ("logits",)),
    "bert": Recipe(_bert, _tokens, ("last_hidden_state", "pooler_output")),
}


class _TensorsToTensors(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives plain tuples, as the exporter and graph capture want."""

    def __init__(self, model: Any, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        results = self.model(**{name: tensors[position] for position, name in enumerate(self.inputs)})
        return tuple(results[name] for name in self.outputs)


def build_feed(row: Row, small: bool) -> Feed:
    batch = min(row.batch, _SMALL_BATCH) if small else row.batch
    feed = RECIPES[row.model].make_feed(batch, small, np.random.default_rng(0))
    return {
        name: array.astype(row.precision.dtype) if array.dtype.kind == "f" else array for name, array in feed.items()
    }


def build_module(row: Row, small: bool, inputs: tuple[str, ...]) -> Any:
    """On the CPU, in the row's precision. Every process gets the same weights."""
    recipe = RECIPES[row.model]
    torch.manual_seed(0)
    model = recipe.make_model(small).eval().requires_grad_(False)
    # Biases start as zeros and scales as ones, and an exporter would drop the work that they stand for.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.02 * torch.randn_like(parameter))
    return _TensorsToTensors(model, inputs, recipe.outputs).eval().to(getattr(torch, row.precision.dtype))
