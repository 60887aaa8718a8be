import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.control.batch_search import BatchSearch

CAPACITY = 10**9
seeded = settings(max_examples=300)


def tried(search, peak_of, capacity=CAPACITY, told=CAPACITY):
    """The sizes that a search tries on a workload with these peaks. Its answer must be exact."""
    sizes = []
    while size := search.next_size():
        assert size not in sizes and size <= search.most
        sizes.append(size)
        if peak_of(size) <= capacity:
            search.ran(size, {"run": peak_of(size)}, told)
        else:
            search.ran_out(size, capacity + 1 if told else None)
    assert search.low == 0 or peak_of(search.low) <= capacity
    assert search.low == search.most or peak_of(search.low + 1) > capacity
    return sizes


@seeded
@given(st.integers(0, CAPACITY * 9 // 10), st.integers(100, CAPACITY // 100))
def test_linear_memory_takes_at_most_four_trials_without_a_prediction(constant, slope):
    assert len(tried(BatchSearch(8, 2**24), lambda size: constant + slope * size)) <= 4


@seeded
@given(
    st.integers(0, CAPACITY // 2), st.integers(100, CAPACITY // 100), st.floats(0.5, 1.3), st.floats(0.8, 1.2)
)
@example(constant=0, slope=4982872, miss=1.046875, tilt=0.8125)
@example(constant=32_400_000, slope=1_100_000, miss=1.024, tilt=0.9091)
def test_and_with_a_prediction_that_is_wrong(constant, slope, miss, tilt):
    predicted = int((CAPACITY - constant) // slope * miss)
    first, predicted_slope = predicted * 3 // 4, int(slope * tilt)
    peak = CAPACITY - (predicted - first) * predicted_slope
    search = BatchSearch(first, 2**24, predicted, predicted_slope, predicted_peak=peak)
    assert len(tried(search, lambda size: constant + slope * size)) <= 4


def test_a_prediction_that_the_first_trial_bears_out_is_tried_next():
    search = BatchSearch(675, 2**24, 900, 10**6, predicted_peak=775 * 10**6)
    assert tried(search, lambda size: 10**8 + 10**6 * size) == [675, 900, 901]


@pytest.mark.parametrize(
    ("peak_of", "most_trials"),
    [
        (lambda size: max(6 * 10**8, 10**6 * size), 10),
        (lambda size: 1000 * size**2, 14),
        (lambda size: 10**8 * (size // 100 + 1), 22),
        (lambda size: CAPACITY if size < 700 else 2 * CAPACITY, 22),
        (lambda size: 2 * CAPACITY, 3),
    ],
    ids=["flat at first", "quadratic", "stairs", "recomputed to a budget", "never fits"],
)
def test_other_memory_is_still_searched_exactly(peak_of, most_trials):
    assert len(tried(BatchSearch(8, 2**24), peak_of)) <= most_trials


def test_fragments_lower_the_capacity_that_is_aimed_at():
    assert (
        len(tried(BatchSearch(8, 2**24), lambda size: 10**7 + 10**6 * size, capacity=CAPACITY * 9 // 10)) <= 5
    )


@pytest.mark.parametrize("answer", range(129, 137))
def test_a_near_miss_on_a_card_takes_at_most_five_trials(answer):
    def peak_of(size):
        return 10**8 + 6 * 10**6 * size

    search = BatchSearch(99, 2**24, 133, 6 * 10**6, has_fragments=True)
    assert len(tried(search, peak_of, capacity=peak_of(answer))) <= 5 + (answer > 134)


@seeded
@given(st.integers(1, 400), st.integers(4, 300), st.integers(10**5, 10**7))
@example(answer=320, predicted=115, slope=9844782)
def test_any_miss_on_a_card_is_still_searched_exactly(answer, predicted, slope):
    search = BatchSearch(predicted * 3 // 4, 2**24, predicted, slope, has_fragments=True)
    assert len(tried(search, lambda size: 2 * 10**6 * size, capacity=2 * 10**6 * answer)) <= 18


def test_an_unknown_capacity_is_found_by_growing_and_halving():
    assert len(tried(BatchSearch(8, 2**24), lambda size: 10**6 * size, told=None)) <= 16


def test_nothing_above_the_most_is_tried():
    assert tried(BatchSearch(8, 50), lambda size: size)[-1] == 50
