"""A candidate's files and a pack, as a case for the judge.

A tensor is first held to the pack's. But an update can magnify rounding that has already passed: Adam divides by a
gradient's size, so if rounding turns the sign of one that is near zero, its weight moves a whole step the other way,
and later steps feel that. So before a tensor fails, its link is taken from the candidate's own inputs, with the same
tolerance.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError, nearest
from mpar.files.pack import Pack
from mpar.files.tensors import Tensors
from mpar.files.text import read_json
from mpar.golden import muon, rules
from mpar.golden.form import OF_PASSES, Clip, Step, link_of
from mpar.golden.keys import Candidate, block_of, kind_of, readings
from mpar.golden.memory import CACHE_BYTES, Cache
from mpar.golden.packs.reference import StoredPack
from mpar.golden.replay import Case, Replay
from mpar.golden.rerun import recorded_groups, runnable_groups, start_of
from mpar.golden.rules import Expected, Setting, Unjudged
from mpar.golden.tolerance import distance, update_error
from mpar.golden.verdict import Verdict
from mpar.layout.blocks import TensorInfo
from mpar.layout.params import ParamSpec, Part, tensor_shapes
from mpar.models.loading import find_model
from mpar.models.user_model import is_users
from mpar.nn import Model
from mpar.optim import MatrixRule
from mpar.optim.groups import RUNS_ADAMW
from mpar.optim.muon import MOMENTUM, Muon

MOST_TO_CHAIN = 2**23  # parameters, for replays that start from replayed weights


class PackCase(Case):
    """`files` opens each of the candidate's steps. Any other step is empty, and taken to have gone as the pack's."""

    reference: StoredPack
    owner = "the pack's"

    def __init__(
        self, pack: Pack, files: Mapping[int, Callable[[], Tensors]], dtype: str, model: Model | None, strict: bool
    ) -> None:
        self.pack, self.files, self.strict, self.counts = pack, dict(files), strict, {}
        if not model and pack.init.is_dir() and not is_users(read_json(pack.init / "config.json")):
            model = find_model(str(pack.init)).model
        self.declared = model  # whose declarations serve even if it cannot be run
        self.groups = runnable_groups(pack, model) if pack.optim and model else recorded_groups(pack)
        infos = pack.step(min(files)).tensors
        self.shapes = {key.partition("/")[2]: info.shape for key, info in self._infos(infos) if kind_of(key) == "param"}
        self.names = [name for name in self.shapes if not self.groups.is_frozen(name)]
        self.reference = StoredPack(pack, model, self.names, dtype)
        self.options = options = self.reference.options
        self.samples = pack.options["global_batch_size"]
        self.rates = {int(step): float(entry["learning_rate"]) for step, entry in pack.manifest["steps"].items()}
        self.peak_rate, self.decay = options.learning_rate or self.rates[1], options.weight_decay
        self.decayed = self._decayed_under(options.decay_tensors)
        self.other_decayed = {flag: self._decayed_under(flag) for flag in ("all", "matrices", "linear")}
        self.steps = {number: self.empty(number) for number in self.rates}
        self.candidates: dict[int, Candidate] = {}
        self.may_chain = False  # only the search for a cause starts a step from replayed weights
        self._cache = Cache(CACHE_BYTES)

    def _infos(self, infos: Mapping[str, TensorInfo]) -> Iterator[tuple[str, TensorInfo]]:
        for key in self.pack.keys:
            if key not in infos:
                raise UsageError(f"{self.pack.folder} is damaged: a step's file lacks {key}")
            yield key, infos[key]

    # What the pack's steps were told.

    @property
    def lacking(self) -> list[str]:
        """The flags, if any, that must name a user's code before the pack's update can be made again."""
        needs_model = self.groups.file or any(isinstance(rule, MatrixRule) for rule in self.groups.rules)
        flags = ["--model"] if needs_model and not self.declared else []
        return flags + ([f"--optim {self.groups.file}"] if self.groups.file and not self.pack.optim else [])

    def _decayed_under(self, decay_tensors: str | None) -> frozenset[str]:
        """By a run's own rule. Without the model, the embedding is taken to be what comes before the first block."""
        if self.declared:
            specs, embedding = list(self.declared.specs), [spec.name for spec in self.declared.specs_by_unit()[0]]
        else:
            specs = [ParamSpec((Part.whole(name, shape),)) for name, shape in self.shapes.items()]
            first_in_a_block = next((n for n, name in enumerate(self.shapes) if block_of(name) is not None), 1)
            embedding = list(self.shapes)[:first_in_a_block]
        decayed = [spec for spec in specs if spec.decays_under(decay_tensors, spec.name in embedding)]
        return frozenset(tensor_shapes(decayed))

    def empty(self, number: int) -> Step:
        options, parts, settings = self.options, defaultdict(list), {}
        for spec in self.declared.specs if self.declared else ():
            for part in spec.parts:
                parts[part.name].append((spec, part))
        adam = Setting(
            rules.adam,
            number=start_of(self.pack)[1] + number,
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
        )
        is_lacking = bool(self.lacking)
        for name in self.names:
            group, decay = self.groups.of(name), self.decay * (name in self.decayed)
            if group.weight_decay is not None and not any(spec.is_fixed for spec, _ in parts[name]):
                decay = group.weight_decay
            setting = replace(adam, rate=self.rates[number] * group.lr_scale, decay=decay, parts=parts[name])
            if is_lacking:
                setting = replace(setting, rule=partial(rules.no_rule, "its code was not named"))
            elif type(group.rule) is Muon:
                setting = replace(setting, rule=rules.muon, beta1=MOMENTUM, is_muon=True)
            elif group.rule and group.rule is not RUNS_ADAMW:
                setting = replace(setting, rule=partial(rules.users_rule, group.rule))
            settings[name] = setting
        return Step(number, settings, Clip(options.max_grad_norm, options.clip_epsilon, groups=[self.names]))

    # The candidate's steps.

    def open(self, number: int, file: Tensors) -> Step:
        infos = dict(self._infos(self.pack.step(number).tensors))
        candidate = self.candidates[number] = Candidate(file, {key: info.shape for key, info in infos.items()})
        vocab = next(iter(self.shapes.values()))[0]

        def refuse(key: str) -> UsageError:
            source, shape = candidate.sources[key], list(infos[key].shape)
            return UsageError(f"{file.path}: {source.key} has shape {list(source.shape)}, and the pack's has {shape}")

        for key, source in candidate.sources.items():
            shape = infos[key].shape
            is_transposed = len(shape) == 2 and source.shape == shape[::-1]
            if not is_transposed and not readings(np.broadcast_to(0, source.shape), key, shape, vocab):
                raise refuse(key)

        def in_packs_shape(key: str) -> Array:
            """Or transposed, if its values are then right. Only the values can tell an activation's axes."""
            stored = candidate.read(key)
            ways = readings(stored, key, infos[key].shape, vocab)
            if len(ways) == 1:
                return ways[0]
            expected = self.stored(number, key)
            if not ways and not expected.fits(stored.T):
                raise refuse(key)
            return min(ways, key=lambda way: distance(way, expected.values)) if ways else stored

        def read(key: str) -> Array:
            return self._cache.get((candidate, key), partial(in_packs_shape, key))

        # Whatever types they are stored in, the tolerances are those of the precision that was named.
        tensors = {key: infos[key]._replace(dtype=np.dtype("float32")) for key in candidate.keys}
        return replace(self.steps[number], keys=candidate.keys, tensors=tensors, read=read)

    def begin(self, step: int) -> Verdict:
        if step not in self.candidates:
            self.steps[step] = self.open(step, self.files[step]())
        candidate = self.candidates[step]
        verdict = Verdict(self.reference.dtype, step, candidate.absent, candidate.unknown, strict=self.strict)
        verdict.strays = candidate.strays()
        verdict.hint = nearest((verdict.strays or verdict.unknown)[0], verdict.absent) if verdict.unknown else ""
        return verdict

    def replicas(self, step: int) -> Iterator[tuple[str, float, float, list[int]]]:
        candidate = self.candidates[step]
        for key in candidate.keys:
            if gap := getattr(candidate.file, "gaps", {}).get(candidate.sources[key].key):
                yield key, gap[0], self.reference.figures(step)[key]["tolerance"], list(gap[1:])

    def undone(self, number: int) -> Step:
        """The weights before a step that the candidate gives alone, from its weights after it.

        One that lies further from the pack's than rounding allows is not believed.
        """
        replay = Replay(self, self.reference.own, number)
        before = replay.previous  # while that step is still empty

        def read(key: str) -> Array:
            (expected, tolerance), update = self.stored(number - 1, key), replay.update(key.partition("/")[2])
            if update.setting.rule is not rules.adam:
                return expected
            undone = (replay.step.wide(key) + rules.adams_change(update)) / update.setting.kept
            return undone if distance(undone, expected) <= tolerance else expected

        keys = [f"param/{name}" for name in self.names]
        values = {key: read(key) for key in keys}
        return replace(before.step, tensors={key: replay.step.tensors[key] for key in keys}, read=values.__getitem__)

    # What its tensors should be.

    def stored(self, number: int, key: str) -> Expected:
        return Expected(self.reference.stored(number, key), self.reference.figures(number)[key]["tolerance"])

    def expected(self, replay: Replay, key: str, verdict: Verdict) -> Expected:
        stored, found = self.stored(replay.number, key), replay.step.read(key)
        if found.shape != stored.values.shape or verdict.first_difference or not self.pack.init.is_dir():
            return stored
        if stored.tolerance < distance(found, stored.values) < math.inf:
            with suppress(Unjudged):
                if (own := stored._replace(values=self._from_own_inputs(replay, key))).fits(found):
                    has_own_start = replay.number > 1 and replay.previous.step.has_all("param")
                    if has_own_start and link_of(key) != "update":
                        verdict.restarted = True
                    else:
                        verdict.own_update = True
                    return own
                if muon.is_iterated_in_bfloat16(replay, key):
                    verdict.bfloat16_muon = True
                    return stored._replace(values=found)
        return stored

    def _from_own_inputs(self, replay: Replay, key: str) -> Array:
        kind, _, name = key.partition("/")
        if kind != "exp_avg_sq" or replay.step.has(f"grad/{name}") or not replay.step.has(f"exp_avg/{name}"):
            return replay.expected(key).values
        update = replay.update(name)  # with no gradient given, the first moment tells what it was
        beta = update.setting.beta1
        grad = (update.after("exp_avg") - beta * update.before("exp_avg")) / (1 - beta)
        return update.setting.rule(update._replace(grad=lambda: grad), kind).values

    def guessed(self, replay: Replay, key: str) -> Expected:
        recipe, own, step, (kind, _, name) = replay.recipe, self.reference.own, replay.step, key.partition("/")
        is_plain = (recipe.of_passes, recipe.scale, recipe.carried) == (own.of_passes, 1, None)
        if kind in OF_PASSES and is_plain and not (recipe.shown_clipped or self.is_chained(step.number)):
            stored = self.stored(step.number, key)
            if stored.fits(step.read(key)):
                return stored  # which spares a forward pass
        expected, mean = replay.expected(key), f"exp_avg/{name}"
        if kind != "param" or replay.has_own_gradients or step.has(mean) or name not in step.settings:
            return expected
        update = replay.update(name)
        if update.setting.rule is not rules.adam:
            return expected
        # A weight's tolerance depends on where its gradient is near zero, and a replayed one may not be the pack's.
        options = replace(self.options, adam_epsilon=update.setting.epsilon)
        error, number = replay.expected(mean).tolerance, step.settings[name].number
        bound = update.setting.rate * update_error(error, update.after("exp_avg_sq"), options, number)
        return expected._replace(tolerance=max(expected.tolerance, bound))

    @property
    def is_small(self) -> bool:
        return self.reference.model is not None and self.reference.model.size <= MOST_TO_CHAIN

    def is_chained(self, step: int) -> bool:
        return self.may_chain and step > 1 and self.is_small and not self.steps[step - 1].has_all("param")
