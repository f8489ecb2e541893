"""Keras models: the named ones, fitting one to the data, and its form as plain functions.

This file and `layout` do not load Keras, which takes seconds.
"""

from collections.abc import Callable

AnyModel = str | Callable  # a name, a Keras model, or a function that returns one
FEATURE_NORM = 4.0  # of the model `edges`: enough that the bias takes little of the clip
TEXT_MODELS = ("lstm", "ngram")
IMAGE_MODELS = ("edges", "edges-moments", "cnn", "cnn-cifar", "cnn-small", "groupnorm")
_FOR_ANY_SHAPE = ("thesis", "mlp", "mlp-600", "mlp-512", "logistic", "linear", "hidden")
NAMED_MODELS = (*_FOR_ANY_SHAPE, *IMAGE_MODELS, *TEXT_MODELS)
