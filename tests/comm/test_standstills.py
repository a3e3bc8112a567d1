"""What the watchdogs make of a standstill. The ranks are objects in one process, and the clock is the test's."""

import contextlib
import json
import threading
from collections import deque

import pytest

from mpar.comm.hangs.channel import Channel
from mpar.comm.hangs.watchdog import Ending, Watchdog
from mpar.comm.post import Post
from mpar.comm.record import ANY_TAG, Call, Members, Transfer


class Ended(Exception):
    pass


class Wire(Post):
    def __init__(self, job, rank, size):
        super().__init__(rank, size)
        self.job, self.inbox = job, deque()

    def send(self, rank, message):
        for other in self.job.ranks:
            if other.post is not self and rank in (None, other.post.rank):
                other.post.inbox.append(json.dumps(message))

    def receive(self):
        return json.loads(self.inbox.popleft()) if self.inbox else None

    def reachable(self):
        return range(self.size)


class Rank(Watchdog):
    def __init__(self, job, rank, size, timeout, report_after, check):
        super().__init__(timeout, job)
        self.job, self.post, self.is_frozen = job, Wire(job, rank, size), False
        self.channel = Channel(self.post, self.status, job)
        self.report_after, self.ends_cycles = report_after, check
        self.monitor.thread, self.monitor.locate = threading.get_ident(), lambda _: "job.py:1"
        self.waits = contextlib.ExitStack()

    def end(self, report, status=1):
        self.job.report, self.job.status = report, status
        raise Ended

    def start(self, op="all_reduce", group="world", ranks=None, to=None, source=None, tag=None, **fields):
        ranks = ranks or range(self.post.size)
        call = Call(op, Members(group, ranks, ranks.index(self.post.rank)), "why", **fields)
        if to is not None:
            call.sends = (Transfer(to, (4,), "float32", 16, tag),)
        if source == "any":
            call.receive_from_anyone(Transfer(0, (4,), "float32", 16, ANY_TAG))
        elif source is not None:
            call.recvs = (Transfer(source, (4,), "float32", 16, tag),)
        self.monitor.start(call)
        return call

    def block(self, *arguments, **keywords):
        self.waits.enter_context(self.monitor.held_up_in(self.start(*arguments, **keywords)))

    def queue(self, *arguments, **keywords):
        self.monitor.open[self.start(*arguments, is_on_gpu=True, is_queued=True, **keywords)] = lambda: False

    def exit(self, status=0):
        self.ending = Ending("has ended", status)


class Job:
    """It is the ranks' clock too. While one of them sleeps, the others answer."""

    def __init__(self, size, timeout=None, report_after=60, check=False):
        self.seconds, self.report, self.status = 0.0, "", None
        self.ranks = [Rank(self, rank, size, timeout, report_after, check) for rank in range(size)]

    def __getitem__(self, rank):
        return self.ranks[rank]

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += 0.1
        for rank in self.ranks:
            if not rank.is_frozen:
                rank.channel.listen()

    def run(self, seconds, each_second=lambda: None):
        """The report that has ended the job, if any."""
        end = self.seconds + seconds
        with contextlib.suppress(Ended):
            while self.seconds < end:
                self.seconds += 1
                each_second()
                for rank in self.ranks:
                    if not rank.is_frozen:
                        rank.tick()
        return self.report


@pytest.fixture(autouse=True)
def no_other_threads(monkeypatch):
    monkeypatch.setattr(threading, "enumerate", list)


def test_by_default_a_long_wait_is_reported_once_and_the_job_goes_on(capsys):
    job = Job(3)
    job[0].block(), job[2].block()
    assert not job.run(58) and not capsys.readouterr().err
    assert not job.run(3600)
    printed = capsys.readouterr().err
    assert printed.count("mpar: ") == 1 and "may only be slow" in printed and "--hang_timeout" not in printed
    assert "the cause is rank 1" in printed and "so ranks 0, 2 wait for rank 1 in all_reduce" in printed


def test_a_later_standstill_is_reported_if_it_lasts_twice_as_long(capsys):
    job = Job(2)
    for seconds, reports in ((90, 1), (90, 0), (130, 1)):
        job[0].block()
        job.run(seconds)
        job[1].start(), job[0].waits.close()
        assert capsys.readouterr().err.count("mpar: ") == reports


def test_a_rank_may_wait_while_the_others_make_calls(capsys):
    job = Job(3)
    job[2].block("exchange", source=0)
    job.run(200, lambda: [job[rank].start(group="pair", ranks=[0, 1]) for rank in (0, 1)])
    assert not capsys.readouterr().err


def test_with_no_rank_in_a_call_the_stacks_are_given_and_no_deadline_passes(capsys):
    assert not Job(3, timeout=5).run(100)
    printed = capsys.readouterr().err
    assert "no rank is in a call" in printed and "the stack of rank" in printed and " in run" in printed


def test_a_deadline_ends_the_job_even_if_rank_0_is_frozen():
    job = Job(3, timeout=20)
    job[0].is_frozen = True
    job[1].block(), job[2].block()
    assert not job.run(19)
    assert "more than 20 s (--hang_timeout)\nthe cause is rank 0\n  rank 0 did not answer" in job.run(10)


def test_progress_on_any_ranks_files_puts_the_deadline_off():
    job = Job(3, timeout=9)
    job[0].block(), job[1].block()

    def read():
        job[2].channel.progress += 1

    assert not job.run(50, read) and "the cause is rank 2" in job.run(15)


@pytest.mark.parametrize(("timeout", "status"), [(None, 7), (900, 7), (0, None)])
def test_a_wait_for_a_rank_that_has_ended_ends_the_job_with_its_status(timeout, status):
    job = Job(3, timeout)
    job[0].block("exchange", source=1), job[1].exit(7)
    job.run(10)
    assert job.status == status and (not status or "no rank can go on\nthe cause is rank 1" in job.report)


def test_a_message_that_is_on_its_way_from_a_rank_that_has_ended_is_waited_for():
    for source in (1, "any"):
        job = Job(2, check=True)
        job[1].start("exchange", to=0, tag=0), job[1].exit(), job[0].block("exchange", source=source, tag=0)
        assert not job.run(30)


def test_a_master_waits_for_the_slow_worker_and_not_for_the_finished_one(capsys):
    job = Job(3)
    job[0].block("exchange", source="any"), job[1].exit()
    assert not job.run(70) and "the cause is rank 2\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("check", "timeout", "is_ended"), [(False, None, False), (False, 99, False), (True, None, True)]
)
def test_only_the_check_ends_a_cycle_early(check, timeout, is_ended):
    job = Job(2, timeout, check=check)
    job[0].block("exchange", to=1), job[1].block("exchange", to=0)
    assert ("a cycle: rank 0 -> rank 1 -> rank 0" in job.run(10)) == is_ended


def test_by_default_a_mismatch_is_reported_and_not_ended(capsys):
    job = Job(3)
    job[0].block(), job[1].block(), job[2].block("barrier")
    assert not job.run(70) and "do not match; rank 2 differs from the rest" in capsys.readouterr().err


def test_another_thread_could_yet_end_a_cycle(monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.Thread()])
    job = Job(2, check=True)
    job[0].block("exchange", source=1), job[1].block("exchange", source=0)
    assert not job.run(30)


def test_a_rank_that_waits_for_something_other_than_a_call_can_go_on():
    job = Job(2, timeout=1800, check=True)
    job[0].block()
    job[1].starting = "is waiting for the compiler"
    assert not job.run(100)


def test_a_longer_cycle_is_given_in_its_order():
    job = Job(3, timeout=2)
    for rank in range(3):
        job[rank].block("exchange", to=(rank - 1) % 3)
    assert "rank 0 -> rank 2 -> rank 1 -> rank 0" in job.run(5)


def test_calls_behind_the_oldest_on_a_gpu_have_not_been_reached():
    job = Job(2, timeout=2)
    job[0].queue(group="a"), job[0].queue(group="b"), job[1].queue(group="b"), job[1].queue(group="a")
    assert "a cycle" in job.run(5)


@pytest.mark.parametrize("way", ["block", "queue"])
def test_a_gpu_is_suspected_only_of_a_call_that_is_on_one(way):
    job = Job(2, timeout=2)
    getattr(job[0], way)(), getattr(job[1], way)()
    assert "cannot be decided" in job.run(5) and ("GPU" in job.report) == (way == "queue")


def test_a_rank_in_a_wait_that_mpar_cannot_see_into_is_not_blamed():
    job = Job(2, timeout=2)
    job[0].block(), job[1].waits.enter_context(job[1].monitor.unseen("Win.Lock"))
    assert "cannot be decided" in job.run(5) and "rank 1 waits in Win.Lock at job.py:1" in job.report


def test_a_call_that_has_ended_on_one_rank_can_be_the_other_side_of_a_mismatch():
    job = Job(2, timeout=2)
    job[0].start("broadcast"), job[1].block("barrier")
    assert "rank 0 has made broadcast" in job.run(5) and "rank 1 waits in barrier" in job.report


@pytest.mark.parametrize(("has_ended", "words"), [(True, "do not match"), (False, "the cause is rank 0")])
def test_another_tag_is_a_mismatch_unless_its_sender_could_still_send_the_right_one(has_ended, words):
    job = Job(2, timeout=2)
    job[0].start("exchange", to=1, tag=0), job[1].block("exchange", source=0, tag=1)
    if has_ended:
        job[0].exit()
    assert words in job.run(5)


def test_a_large_job_gets_a_short_report():
    job = Job(64, timeout=2)
    for rank in range(1, 64):
        job[rank].block("exchange", source=rank - 1)
    assert "the cause is rank 0" in job.run(5) and len(job.report.splitlines()) < 24
