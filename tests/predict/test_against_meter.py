"""Plans beside real runs of the same loop under the CPU meter."""

import pytest
import torch

from orchestrator.predict.predictor import Predictor
from tests.predict.measuring import measure
from tests.predict.specs import spec_for

AOT = {"compile__backend": "aot_eager"}
ONE_RANK = {
    "mlp": spec_for("Mlp", 1024),
    "convolutions": spec_for("Convolutional", 32),
    "transformer with dropout": spec_for("Transformer", 16),
    "lstm": spec_for("Recurrent", 32),
    "data set held in tensors": spec_for("HoldsEverything", 1024),
    "ragged batches": spec_for("Ragged", 16),
    "autocast": spec_for("Transformer", 16, precision__autocast="bfloat16"),
    "loss scaling": spec_for("Mlp", 64, precision__autocast="float16"),
    "bf16 weights": spec_for("Mlp", 256, precision__parameters="bfloat16"),
    "bf16 products at the peak": spec_for("Mlp", 4096, precision__parameters="bfloat16", mode="inference"),
    "accumulation": spec_for("Mlp", 2048, accumulate=4),
    "evaluation": spec_for("Convolutional", 16, eval__every=2, eval__batch_size=128),
    "inference": spec_for("Transformer", 32, mode="inference"),
    "fused and clipped": spec_for("Mlp", optimizer__implementation="fused", optimizer__clip=1.0),
    "nadamw": spec_for("Mlp", optimizer="nadamw"),
    "no optimizer": spec_for("Mlp", optimizer="none"),
    "blocks": spec_for("Convolutional", 32, recompute="blocks"),
    "cheap": spec_for("Convolutional", 32, recompute="cheap"),
    "budget": spec_for("Mlp", 2048, recompute="optimal", recompute__budget="28MiB"),
    "aot_eager": spec_for("Convolutional", 32, **AOT),
    "compiled blocks with dropout": spec_for(
        "gpt", 8, options={"layers": 2, "dropout": 0.1}, recompute="blocks", **AOT
    ),
    "inductor": spec_for("Mlp", 1024, compile__backend="inductor"),
}
if torch.backends.cpu.get_cpu_capability() == "AVX2":
    ONE_RANK |= {
        f"avx2 {name}": spec_for("OneWindow", 2, options=options, optimizer="none")
        for name, options in {
            "window taller than its input": {"size": 2},
            "dilated window": {"dilation": 2},
            "depthwise, channels last": {"kernel_size": 5, "groups": 256, "channels_last": True},
        }.items()
    }
TWO_RANKS = {
    name: spec_for("Deep", ranks=2, **changes)
    for name, changes in {
        "ddp": {},
        "bucket views": {"parallel__gradient_as_bucket_view": True},
        "zero": {"parallel": "zero"},
        "fsdp": {"parallel": "fsdp"},
    }.items()
}


def beside_measurements(cases, folder):
    predictor, plans, recomputation = Predictor(), [], []
    for spec in cases.values():
        plans.append(predictor.plan(spec))
        recomputation.append(predictor.candidates(spec).recomputation(spec))
    measured = measure(list(cases.values()), folder, recomputation)
    return {name: (plan, *figures) for name, plan, figures in zip(cases, plans, measured, strict=True)}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return beside_measurements(ONE_RANK, tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return beside_measurements(TWO_RANKS, tmp_path_factory.mktemp("two"))


@pytest.mark.parametrize("case", ONE_RANK)
def test_a_plan_is_within_3_percent_of_the_meter(one_rank, case):
    plan, peak, resident = one_rank[case]
    assert plan.allocated_bytes == pytest.approx(peak, rel=0.03)
    assert plan.resident_bytes == pytest.approx(resident, rel=0.03, abs=2**16)


def test_a_budget_bounds_the_measured_peak(one_rank):
    _, peak, _ = one_rank["budget"]
    assert (
        peak <= ONE_RANK["budget"].recompute.budget < Predictor().plan(spec_for("Mlp", 2048)).allocated_bytes
    )


def test_ddp_is_predicted_with_its_buckets(two_ranks):
    plan, peak, _ = two_ranks["ddp"]
    assert plan.allocated_bytes == pytest.approx(peak, rel=0.01)
    assert plan.kinds["communication"] == pytest.approx(plan.kinds["parameters"], rel=0.01)


@pytest.mark.parametrize("case", ["bucket views", "zero", "fsdp"])
def test_savings_over_ddp_are_within_10_percent_of_the_plans(two_ranks, case):
    (ddp_plan, ddp_peak, _), (plan, peak, _) = two_ranks["ddp"], two_ranks[case]
    assert ddp_peak - peak > ddp_peak / 10
    assert ddp_peak - peak == pytest.approx(ddp_plan.allocated_bytes - plan.allocated_bytes, rel=0.1)
