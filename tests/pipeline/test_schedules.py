import pytest

from mpar.errors import UsageError
from mpar.pipeline.schedule import Compute, Exchange, build_schedule
from mpar.pipeline.simulate import Deadlock, simulate


@pytest.mark.parametrize(("name", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)])
@pytest.mark.parametrize("stages", range(2, 9))
def test_every_schedule_ends_under_nccls_rules_or_is_refused(name, chunks, stages):
    for micros in range(1, 17):
        simulate(build_schedule("forward", stages, chunks, micros))
        try:
            timeline = simulate(build_schedule(name, stages, chunks, micros))
        except UsageError as refusal:
            assert name == "interleaved" and micros % stages and f"multiple of {stages}" in str(refusal)
            continue
        done = [slot.work for slots in timeline.stages for slot in slots]
        assert len(done) == len(set(done)) == 2 * micros * stages * chunks
        if name != "interleaved" or micros % stages == 0:  # the messages add nothing to the textbook bubble
            assert timeline.bubble == pytest.approx((stages - 1) / (micros * chunks + stages - 1))


def test_the_simulator_finds_the_deadlock_of_ungrouped_messages():
    def ungrouped(step):
        if isinstance(step, Compute):
            return [step]
        return [Exchange((work,), ()) for work in step.sends] + [Exchange((), (work,)) for work in step.recvs]

    schedule = [[piece for step in steps for piece in ungrouped(step)] for steps in build_schedule("1f1b", 2, 1, 4)]
    with pytest.raises(Deadlock, match="stage 0 waits for stage 1; stage 1 waits for stage 0"):
        simulate(schedule)


def test_the_simulator_finds_work_without_its_input():
    schedule = [[step for step in steps if isinstance(step, Compute)] for steps in build_schedule("gpipe", 2, 1, 2)]
    with pytest.raises(Deadlock, match="without its input"):
        simulate(schedule)


def test_1f1b_holds_fewer_micro_batches_than_gpipe():
    def most_in_flight(name):
        held, most = 0, 0
        for step in build_schedule(name, 4, 1, 12)[0]:
            held += isinstance(step, Compute) and (-1 if step.backward else 1)
            most = max(most, held)
        return most

    assert (most_in_flight("1f1b"), most_in_flight("gpipe")) == (4, 12)
