"""A recording and one reference, as a case for the judge."""

from collections.abc import Collection, Iterator

from mpar.golden import muon
from mpar.golden.form import Fault, link_of
from mpar.golden.recording import habits
from mpar.golden.recording.own_model import OwnModel
from mpar.golden.recording.pair import other_settings
from mpar.golden.recording.reader import Recording
from mpar.golden.recording.slopes import TOKEN_LOSS, Slopes
from mpar.golden.replay import Case, Replay
from mpar.golden.rules import Expected, Unjudged
from mpar.golden.verdict import Verdict
from mpar.layout.blocks import TensorInfo


class RecordedCase(Case):
    """`forward` judges the forward pass, if mpar has a model for it. `lent` are the weights whose rule is `one`'s."""

    reference: Slopes
    owner = "its setting"

    def __init__(
        self,
        recording: Recording,
        reference: Slopes,
        forward: OwnModel | None,
        one: Recording | None,
        lent: Collection[str],
    ) -> None:
        self.recording, self.reference, self.forward, self.one, self.lent = recording, reference, forward, one, lent
        self.steps, self.shapes = dict(recording.steps), recording.shapes
        for number, step in recording.steps.items():
            step.keys = step.keys_to_judge()
            if forward and number in forward.token_losses:
                losses = step.derived[TOKEN_LOSS] = forward.token_losses[number]
                step.tensors = {**step.tensors, TOKEN_LOSS: TensorInfo(losses.shape, losses.dtype)}
                step.keys.insert(0, TOKEN_LOSS)

        first = recording.steps[1]
        self.counts = {"the number of ranks": recording.ranks}
        self.counts["the number of micro-batches"] = len(first.by_rank[0]["passes"])
        self.samples = len(first.passes)  # or at least, whatever divides this may count ranks or micro-batches
        self.rates = {
            n: max((each.rate for each in step.settings.values()), default=0) for n, step in self.steps.items()
        }
        self.peak_rate = max(self.rates.values())
        self.decay = max((each.decay for each in first.settings.values()), default=0)
        self.decayed = frozenset(name for name, each in first.settings.items() if each.decay)

    def begin(self, step: int) -> Verdict:
        return Verdict(self.reference.dtype, step)

    def reference_for(self, key: str) -> Slopes:
        return self.forward if self.forward and key == TOKEN_LOSS else self.reference

    def faults(self, step: int) -> Iterator[Fault]:
        yield from habits.faults(self.recording, step)
        if self.one:
            yield from other_settings(self.one, self.recording, step)

    def replicas(self, step: int) -> Iterator[tuple[str, float, float, list[int]]]:
        recorded = self.recording.steps[step]
        return habits.gaps(recorded, "before", *(() if recorded.is_reduced_late else ("grad", "used")), "param")

    def guessed(self, replay: Replay, key: str) -> Expected:
        step, link = self.recording.steps[replay.number], link_of(key)
        if link == "clip" and step.has_several_limits:
            raise Unjudged("it clips by several limits")
        expected, found = replay.expected(key), step.read(key)
        if expected.fits(found):
            return expected
        if link == "clip" and (ratio := step.norm_ratio(key.partition("/")[2])):
            as_summed = expected._replace(values=ratio * expected.values)  # with no more tolerance
            return as_summed if as_summed.fits(found) else expected
        is_muons = link == "update" and muon.is_iterated_in_bfloat16(replay, key)
        return expected._replace(values=found) if is_muons else expected

    def expected(self, replay: Replay, key: str, verdict: Verdict) -> Expected:
        expected, step, name = self.guessed(replay, key), self.recording.steps[replay.number], key.partition("/")[2]
        if expected.fits(step.read(key)):
            verdict.bfloat16_muon |= key == f"param/{name}" and step.settings[name].is_muon
        elif link_of(key) == "update" and not step.is_pytorchs(name) and name not in self.lent:
            raise Unjudged(f"{step.classes[name]} is the script's own, and does not do just what PyTorch's would")
        elif link_of(key) in self.reference.links and (excuse := self.reference_for(key).excuse(replay.number, key)):
            raise Unjudged(excuse)
        return expected
