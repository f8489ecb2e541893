"""The workloads' models in PyTorch, with their weights read and set in Keras's layout."""

import itertools

import numpy as np
import torch
from torch import nn

from benchmarks.task import Task, initial_weights

_TO_KERAS = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}  # axes, by a weight's rank


class _FlattenChannelsLast(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


def layers(task: Task) -> list[nn.Module]:
    """The task's model, holding the shared initial weights."""
    stack = _architecture(task.model)
    stack = [each for each in stack if task.dropout or not isinstance(each, nn.Dropout)]
    views = _keras_views(nn.Sequential(*stack))
    for view, values in zip(views, initial_weights([each.shape for each in views]), strict=True):
        view[...] = values
    return stack


def weights(model: nn.Module) -> list[np.ndarray]:
    return [view.copy() for view in _keras_views(model)]


def _keras_views(model: nn.Module) -> list[np.ndarray]:
    return [each.detach().numpy().transpose(_TO_KERAS[each.ndim]) for each in model.parameters()]


def _architecture(name: str) -> list[nn.Module]:
    match name:
        case "mlp":
            return _dense(784, 200, 200)
        case "mlp-wide":
            return _dense(784, 512, 256, 128)
        case "cnn-small":
            return [
                nn.Unflatten(1, (1, 28)),
                *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.Tanh(), nn.MaxPool2d(2)),
                nn.ZeroPad2d((1, 2, 1, 2)),  # Keras's "same" puts the odd pixel last
                *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), _FlattenChannelsLast()),
                *(nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
            ]
        case "cnn":
            return [
                nn.Unflatten(1, (1, 28)),
                *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
                *(nn.MaxPool2d(2), nn.Dropout(0.25), _FlattenChannelsLast()),
                *(nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
            ]
    raise ValueError(f"There is no PyTorch model {name!r}.")


def _dense(*widths: int) -> list[nn.Module]:
    hidden = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return [nn.Flatten(), *itertools.chain(*hidden), nn.Linear(widths[-1], 10)]
