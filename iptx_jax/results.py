"""What results.json holds. docs/formats.md describes it."""

from iptx_jax.inputs import Inputs, Texts
from iptx_jax.storage import Json
from iptx_jax.tokenizer.expansion import Expansion
from iptx_jax.tokenizer.folder import Tokenizer

POINTS = ("base", "swap", "stage1", "stage2")


def compile_results(
    inputs: Inputs, expansion: Expansion, held_out: Texts, tokenizer: Tokenizer, scores: Json, stages: Json
) -> Json:
    sources = {}
    for source in inputs.sources:
        name, documents = source.name, held_out[source.name]
        before, after = (sum(map(len, each.encode(documents))) for each in (inputs.base_tokenizer, tokenizer))
        sources[name] = {
            "kept": source.kept,
            "held_out_documents": len(documents),
            "tokens_before": before,
            "tokens_after": after,
            "times_fewer_tokens": before / after,
            "scored_bytes": scores["base"][name]["bytes"],
            "bits_per_byte": {
                point: scores[point][name]["bits_per_byte"] if point in scores else None for point in POINTS
            },
            "probability_moved_to_new_ids": scores["old-ids"][name]["new_token_probability"],
        }
    notes = list(expansion.notes)
    if rowless := list(range(inputs.spec.rows, expansion.base_size)):
        notes.append(
            f"The base has no rows for ids {rowless[0]} to {rowless[-1]}; they began as the mean of all rows."
        )
    return {
        "key": inputs.key,
        "base_model": inputs.settings.model,
        "base_size": expansion.base_size,
        "size": expansion.size,
        "new_tokens": len(expansion.tokens),
        "split": expansion.split,
        "split_reason": expansion.split_reason,
        "export_dtype": inputs.export_dtype,
        "sources": sources,
        "stages": stages,
        "notes": notes,
    }
