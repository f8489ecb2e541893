"""The named models for next-token prediction. Each takes a length and a vocabulary's size."""

import keras
from keras import layers, ops

# For contexts of one, two and three tokens: the rows of a table, primes that spread them evenly,
# and a factor on it. Short contexts recur most, and with no factor would fill the clip.
_TABLES = ((2039, 0.3), (2039, 0.6), (8191, 1.0))
_MOST_NGRAM_WEIGHTS = 2**21  # in a table


def lstm(length: int, vocabulary: int) -> keras.Model:
    """TFF's model for Shakespeare (Reddi et al. 2021). cuDNN's kernel cannot be used under XLA."""
    recurrent = [layers.LSTM(256, return_sequences=True, use_cudnn=False) for _ in range(2)]
    embedding, output = layers.Embedding(vocabulary, 8), layers.Dense(vocabulary)
    return keras.Sequential([keras.Input((length,)), embedding, *recurrent, output])


def ngram(length: int, vocabulary: int) -> keras.Model:
    """Logistic regression on the last one, two and three tokens, hashed to the rows of tables.

    A client's update touches few of the weights, and so stands out from the noise on each.
    """
    inputs = keras.Input((length,))
    context = earlier = ops.cast(inputs, "int32")
    logits = 0
    for order, (most_rows, factor) in enumerate(_TABLES, start=1):
        rows = min(vocabulary**order, most_rows, max(_MOST_NGRAM_WEIGHTS // vocabulary, 1))
        table = layers.Embedding(rows, vocabulary, embeddings_initializer="zeros")
        logits += factor * table(ops.mod(context, rows))
        earlier = ops.pad(earlier[:, :-1], [(0, 0), (1, 0)])
        context = ops.mod(context, 2**31 // vocabulary - 1) * vocabulary + earlier
    return keras.Model(inputs, logits)
