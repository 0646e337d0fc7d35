"""Scores a run at each point, and compiles what results.json holds. docs/formats.md describes it."""

from dataclasses import asdict
from functools import partial

from iptx_jax.corpus.held_out import sample_passages
from iptx_jax.evaluate.bits_per_byte import measure
from iptx_jax.inputs import Division, Inputs, Texts
from iptx_jax.models.decoder import Decoder
from iptx_jax.storage import Json
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import Workdir

POINTS = ("base", "swap", "stage1", "stage2")

_PROBE_BYTES = 1500  # Of each source, to see how much probability the swap moves.


class Scoreboard:
    def __init__(self, inputs: Inputs, work: Workdir, texts: Division, tokenizer: Tokenizer) -> None:
        self._inputs, self._work, self._texts, self._tokenizer = inputs, work, texts, tokenizer
        self._scores: Json = {}

    def _measure(self, model: Decoder, texts: Texts, point: str) -> Json:
        inputs = self._inputs
        tokenizer = inputs.base_tokenizer if point in ("base", "old-ids") else self._tokenizer
        size = _PROBE_BYTES if point == "old-ids" else inputs.settings.eval_bytes
        passages = {name: sample_passages(documents, size) for name, documents in texts.items()}
        return {
            name: asdict(measure(model, tokenizer, each, inputs.layout, f"Scoring {name} ({point})"))
            for name, each in passages.items()
        }

    def score(self, point: str, key: str, model: Decoder) -> None:
        """`point` is one of POINTS, or "old-ids" for the swapped model on text in the base's tokens."""
        measure_now = partial(self._measure, model, self._texts.evaluation, point)
        self._scores[point] = self._work.record(f"score-{point}", key, measure_now)

    def validate(self, model: Decoder) -> dict[str, float]:
        scores = self._measure(model, self._texts.validation, "validation")
        return {name: score["bits_per_byte"] for name, score in scores.items()}

    def _source_results(self, name: str) -> Json:
        documents, scores = self._texts.evaluation[name], {point: each[name] for point, each in self._scores.items()}
        before, after = (
            sum(map(len, each.encode_documents(documents))) for each in (self._inputs.base_tokenizer, self._tokenizer)
        )
        return {
            "held_out_documents": len(documents),
            "tokens_before": before,
            "tokens_after": after,
            "times_fewer_tokens": before / after,
            "scored_bytes": scores["base"]["bytes"],
            "bits_per_byte": {point: scores.get(point, {}).get("bits_per_byte") for point in POINTS},
            "probability_moved_to_new_ids": scores["old-ids"]["new_token_probability"],
        }

    def results(self, expansion: Expansion, stages: Json) -> Json:
        inputs, notes = self._inputs, list(expansion.notes)
        if rowless := range(inputs.spec.rows, expansion.base_size):
            notes.append(f"The base has no rows for ids {rowless[0]} to {rowless[-1]}; they began as the mean row.")
        return {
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
            "stages": stages,
            "notes": notes,
        }
