"""Scores a run at each point, and compiles what results.json holds. docs/formats.md describes it."""

from dataclasses import asdict
from functools import cache, cached_property, partial

from iptx_jax.corpus.held_out import sample_passages, within
from iptx_jax.corpus.tasks import Item
from iptx_jax.evaluate import cloze
from iptx_jax.evaluate.bits_per_byte import measure
from iptx_jax.evaluate.choices import score_choices
from iptx_jax.evaluate.writing import check_writing
from iptx_jax.inputs import Division, Inputs, Texts
from iptx_jax.models.decoder import Decoder
from iptx_jax.models.decoding import Decoding
from iptx_jax.report.tokens import example_of, token_groups
from iptx_jax.report.verdict import judge_run
from iptx_jax.storage import Json, digest
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.tokenizer.pruning import surviving_pieces
from iptx_jax.workdir import Workdir

POINTS = ("base", "swap", "stage1", "stage2")

_PROBE_BYTES = 1500  # Of each source, to see how much probability the swap moves.
_CLOZE_BYTES = 2_000_000


class Scoreboard:
    def __init__(
        self, inputs: Inputs, work: Workdir, texts: Division, tokenizer: Tokenizer, expansion: Expansion
    ) -> None:
        self._inputs, self._work, self._texts = inputs, work, texts
        self._tokenizer, self._expansion = tokenizer, expansion
        self._scores: Json = {}
        self._checks: Json = {"tasks": {}, "cloze": {}, "writing": {}}  # By kind, then name, then "base" or "final".

    def _tokenizer_at(self, point: str) -> Tokenizer:
        return self._inputs.base_tokenizer if point in ("base", "old-ids") else self._tokenizer

    def _measure(self, model: Decoder, texts: Texts, point: str) -> Json:
        tokenizer, layout = self._tokenizer_at(point), self._inputs.layout
        size, traded = self._inputs.settings.eval_bytes, {}
        if point == "old-ids":
            size, traded = _PROBE_BYTES, surviving_pieces(self._inputs.base_vocabulary, self._expansion.pruned)
        passages = {name: sample_passages(documents, size) for name, documents in texts.items()}
        return {
            name: asdict(measure(model, tokenizer, each, layout, f"Scoring {name} ({point})", traded))
            for name, each in passages.items()
        }

    def score(self, point: str, key: str, model: Decoder) -> None:
        """`point` is one of POINTS, or "old-ids" for the swapped model on text in the base's tokens."""
        measure_now = partial(self._measure, model, self._texts.evaluation, point)
        self._scores[point] = self._work.record(f"score-{point}", key, measure_now)

    def measure_in_training(self, model: Decoder, text: str) -> dict[str, float]:
        scores = self._measure(model, getattr(self._texts, text), text)
        return {name: score["bits_per_byte"] for name, score in scores.items()}

    @cached_property
    def _cloze(self) -> dict[str, list[Item]]:
        inputs, tests = self._inputs, {}
        for name in inputs.settings.data if inputs.settings.checks.cloze_items else []:
            texts, terms = within(self._texts.evaluation[name], _CLOZE_BYTES), inputs.cloze_terms
            found = (
                cloze.terms_in(texts, terms) if terms else cloze.new_tokens_in(texts, self._tokenizer, self._expansion)
            )
            tests[name] = cloze.cloze_items(found, inputs.settings.checks.cloze_items)
        return {name: items for name, items in tests.items() if items}

    def score_fully(self, point: str, key: str, model: Decoder) -> None:
        """With the checks too. Each is a step of its own, so adding a task redoes nothing else."""
        self.score(point, key, model)
        tokenizer, role = self._tokenizer_at(point), "base" if point == "base" else "final"
        decoding = cache(partial(Decoding, model, tokenizer.size, self._inputs.layout))

        def choose(items: list[Item], label: str) -> Json:
            return score_choices(decoding(), tokenizer, items, label)

        def write(count: int) -> Json:
            new_ids = self._expansion.new_ids if role == "final" else set()
            return check_writing(decoding(), tokenizer, new_ids, self._texts.evaluation, count)

        for kind, tests in {"tasks": self._inputs.tasks, "cloze": self._cloze}.items():
            for name, items in tests.items():
                score = self._work.record(kind, digest(key, items), partial(choose, items, f"{kind}: {name} ({role})"))
                self._checks[kind].setdefault(name, {})[role] = score
        if count := self._inputs.settings.checks.samples:
            for name, figures in self._work.record("writing", digest(key, count), partial(write, count)).items():
                self._checks["writing"].setdefault(name, {})[role] = figures

    def _source_results(self, name: str) -> Json:
        documents, scores = self._texts.evaluation[name], {point: each[name] for point, each in self._scores.items()}
        tokenizers = {"before": self._inputs.base_tokenizer, "after": self._tokenizer}
        before, after = (sum(map(len, each.encode_documents(documents))) for each in tokenizers.values())
        bits = {point: scores.get(point, {}).get("bits_per_byte") for point in POINTS}
        return {
            "held_out_documents": len(documents),
            "tokens_before": before,
            "tokens_after": after,
            "times_fewer_tokens": before / after,
            "scored_bytes": scores["base"]["bytes"],
            "bits_per_byte": bits,
            "final_bits_per_byte": [score for score in bits.values() if score is not None][-1],
            "probability_moved_to_new_ids": scores["old-ids"]["new_token_probability"],
            "example": {when: token_groups(example_of(documents), each) for when, each in tokenizers.items()},
        }

    def _curve(self, stages: Json, records: list[Json]) -> list[Json]:
        """Held-out bits per byte from the swap on, against the training so far."""

        def bits(point: str) -> Json:
            return {name: score["bits_per_byte"] for name, score in self._scores[point].items()}

        spent = {"tokens": 0, "flops": 0.0, "seconds": 0.0}
        curve = [{"stage": "swap", **spent, "bits_per_byte": bits("swap")}]
        for stage in stages:
            for record in (each for each in records if each["stage"] == stage):
                spent["tokens"] += (tokens := sum(record.get("tokens", {}).values()))
                spent["flops"] += tokens * stages[stage]["flops"] / stages[stage]["tokens"]
                spent["seconds"] += record.get("seconds", 0)
                if "held_out" in record:
                    curve.append({"stage": stage, **spent, "bits_per_byte": record["held_out"]})
            curve.append({"stage": stage, **spent, "bits_per_byte": bits(stage)})
        return curve

    def results(self, stages: Json, records: list[Json]) -> Json:
        inputs, expansion, notes = self._inputs, self._expansion, list(self._expansion.notes)
        if rowless := range(inputs.spec.rows, expansion.base_size):
            notes.append(f"The base has no rows for ids {rowless[0]} to {rowless[-1]}; they were added as new rows.")
        results = {
            "key": inputs.key,
            "base_model": inputs.settings.model,
            "base_size": expansion.base_size,
            "size": expansion.size,
            "new_tokens": len(expansion.tokens),
            "split": expansion.split,
            "split_reason": expansion.split_reason,
            "runtimes": expansion.runtimes,
            "export_dtype": inputs.export_dtype,
            "sources": {each.name: {"kept": each.kept, **self._source_results(each.name)} for each in inputs.sources},
            **self._checks,
            "stages": stages,
            "curve": self._curve(stages, records),
            "notes": notes,
        }
        return results | {"verdict": judge_run(results)}
