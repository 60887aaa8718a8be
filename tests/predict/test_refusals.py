"""Which layouts `size` still tries after one has failed."""

from orchestrator.predict.sizing.choices import Choice
from orchestrator.predict.sizing.refusals import Refusals


def after(refused, accepted=()):
    refusals = Refusals()
    for choice in accepted:
        refusals.accept(choice)
    refusals.refuse(refused)
    return refusals.allows


def test_a_degree_that_fails_is_not_tried_with_other_remedies():
    allows = after(Choice(tensor=4, recompute="blocks"), accepted=[Choice(recompute="blocks")])
    assert not allows(Choice("fsdp", tensor=4, offload="optimizer"))
    assert allows(Choice(tensor=2, recompute="blocks"))


def test_a_degree_is_not_blamed_for_a_remedy_that_has_never_worked():
    allows = after(Choice(tensor=2, recompute="optimal"))
    assert allows(Choice(tensor=2))
    assert allows(Choice(recompute="optimal"))
    assert not allows(Choice(tensor=2, recompute="optimal", accumulate=4))


def test_settings_that_work_apart_are_refused_only_together():
    apart = [Choice(pipeline=2), Choice(offload="activations")]
    allows = after(Choice(pipeline=2, offload="activations"), accepted=apart)
    assert all(map(allows, apart))
    assert not allows(Choice(pipeline=2, offload="activations", loss_chunks=8))


def test_a_plain_layout_that_fails_rules_out_nothing():
    assert after(Choice("fsdp"))(Choice("zero"))
