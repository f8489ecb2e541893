"""Parses `tf.train.Example` records without TensorFlow, which takes seconds to import."""

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

# The part of TensorFlow's example.proto that is needed. On the wire, a map is a list of entries.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features"
  field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Feature"
  field { name: "float_list" number: 2 type_name: "FloatList" }
  field { name: "int64_list" number: 3 type_name: "Int64List" } }
message_type { name: "FloatList"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Int64List"
  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def parse_image(record: bytes) -> tuple[np.ndarray, int]:
    """The 28 x 28 `pixels` and the `label` of a record. Raises ValueError if it has none."""
    try:
        features = {entry.key: entry.value for entry in Example.FromString(record).features.entries}
        pixels, (label,) = features["pixels"].float_list, features["label"].int64_list.value
    except (message.DecodeError, KeyError, TypeError, ValueError):
        raise ValueError("a record is not a tf.train.Example with pixels and a label") from None
    if len(pixels.value) != 784:
        raise ValueError(f"a record has {len(pixels.value)} pixels, not 784")
    # Written out again, the list ends in its packed floats: far faster than reading them singly.
    return np.frombuffer(pixels.SerializeToString()[-4 * 784 :], "<f4").reshape(28, 28), label
