import math

import pytest

from tffdp.privacy.clipping import Group
from tffdp.privacy.mechanism import MECHANISMS, Kind


def groups(shapes):
    sizes = [math.prod(shape) for shape in shapes]
    return [Group(arrays=1, share=math.sqrt(size / sum(sizes))) for size in sizes]


@pytest.fixture
def by_layer(monkeypatch):
    """Per-layer clipping, added as docs/architecture.md says, under the name `by-layer`."""
    monkeypatch.setitem(MECHANISMS, "by-layer", Kind(grouping=groups))
