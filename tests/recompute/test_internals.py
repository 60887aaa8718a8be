"""These fail when torch changes a private behaviour that planning relies on."""

import pytest
import torch
from torch import nn

from orchestrator.recompute import internals
from tests.recompute.models import ReversedGradient


def test_a_node_has_the_number_that_forward_gave_it():
    number = internals.next_node_number()
    result = torch.ones((), requires_grad=True).sin().cos()
    assert [each for each, _ in internals.nodes_behind(result)] == [number + 1, number]


def test_a_custom_function_takes_a_number_even_without_tensors():
    number = internals.next_node_number()
    ReversedGradient.apply("a stand-in for a proxy")
    assert internals.next_node_number() == number + 1


def test_batch_norm_in_training_gives_the_same_whatever_its_statistics():
    layer, inputs = nn.BatchNorm1d(4), torch.randn(8, 4)
    expected = layer(inputs)
    layer.running_mean.fill_(torch.nan)
    layer.num_batches_tracked = None
    assert internals.ignores_its_statistics(layer) and torch.equal(layer(inputs), expected)
    assert not internals.ignores_its_statistics(layer.eval())


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_is_seen(kind):
    module = nn.Identity()
    assert not internals.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert internals.has_hooks(module)
