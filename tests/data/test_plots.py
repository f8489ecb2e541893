import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from tffdp import UsageError, load


@pytest.mark.parametrize("shape", [(5, 5), (5, 5, 1), (5, 5, 3)])
@pytest.mark.parametrize("kind", ["sizes", "labels", "examples"])
def test_plots_draw_on_the_given_axes(kind, shape):
    images = np.random.default_rng(0).random((50, *shape))
    data = load((images, ["$5_$", "b"] * 25), clients=7, partition="dirichlet:0.5")
    figure = Figure()
    ax = figure.subplots()
    assert data.plot(kind, ax=ax) is figure
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    figure.savefig(io.BytesIO(), dpi=30)


def test_who_holds_what():
    data = load({"a": ([1, 2], [0, 0]), "b": ([3, 4], [0, 1])}, val_fraction=0, test_fraction=0)
    assert data.plot("labels").axes[0].images[0].get_array().tolist() == [[1, 0.5], [0, 0.5]]
    with pytest.raises(UsageError, match="Choose from: sizes, labels"):
        data.plot("examples")
