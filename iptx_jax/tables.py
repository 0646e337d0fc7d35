"""The summaries that commands print."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from iptx_jax.console import describe_runtimes
from iptx_jax.report.figures import BASE_ROW
from iptx_jax.report.verdict import USES_ITS_TOKENS
from iptx_jax.storage import Json

if TYPE_CHECKING:
    from iptx_jax.tokenizer.expansion import Expansion
    from iptx_jax.tokenizer.profile import Profile

_TERMS_SHOWN = 30
_WORDS_SHOWN = 8
_CHECKS = ("tasks", "cloze", "writing")
_MEMORY_ROWS = {
    "vocabulary": ("vocabulary", 1),
    "embedding and head, MB": ("embedding_and_head_bytes", 1e6),
    "file, MB": ("file_bytes", 1e6),
    "peak memory, MB": ("peak_memory_bytes", 1e6),
}
_SPEED_ROWS = {
    "tokens a prompt": ("tokens_per_prompt", 1),
    "prefill, ms": ("prefill_seconds", 1e-3),
    "tokens/s": ("tokens_per_second", 1),
    "characters/s, reference text": ("reference_characters_per_second", 1),
    "characters/s, own output": ("own_characters_per_second", 1),
    "KV cache, MB per 1,000 characters": ("kv_bytes_per_1000_characters", 1e6),
}


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if not table.rows:
        return
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A file has no edge to wrap at.
    console.print(table)


def _label(name: str, kept: bool) -> str:
    return f"{name} (kept)" if kept else name


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def print_expansion(expansion: Expansion) -> None:
    traded = f", in place of {len(expansion.pruned):,} old ones" if expansion.pruned else ""
    print(f"Added {len(expansion.tokens):,} tokens{traded}: {expansion.base_size:,} -> {expansion.size:,}.")
    print(f"Split rule: {expansion.split} ({expansion.split_reason}).")
    print(describe_runtimes(expansion.runtimes))
    if expansion.sources:
        _print_table(
            ["source", "tokens before", "tokens after", "times fewer", "lines changed", "not NFC"],
            (
                [
                    _label(name, source.kept),
                    f"{source.tokens_before:,}",
                    f"{source.tokens_after:,}",
                    f"{source.tokens_before / max(1, source.tokens_after):.2f}",
                    _cell(source.lines_changed, ".2%"),
                    f"{source.not_nfc:.1%}",
                ]
                for name, source in expansion.sources.items()
            ),
        )
    if expansion.terms:
        counts = Counter(term.status for term in expansion.terms)
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        print(f"Terms: {summary}. Each one's status is in expansion.json.")
        for term in sorted(expansion.terms, key=lambda term: term.status != "cut")[:_TERMS_SHOWN]:
            print(f"  {term.status:9} {term.term}" + (f": {term.reason}" if term.reason else ""))
    for note in expansion.notes:
        print(note)


def print_profile(profile: Profile) -> None:
    print("A ceiling is the most times fewer tokens that a split rule allows, however many are added.")
    _print_table(
        ["source", "tokens/char", "tokens/word", "ceiling: keep", "marks", "phrases"],
        (
            [_label(name, source.kept), f"{source.tokens / source.characters:.3f}", f"{source.tokens_per_word:.2f}"]
            + [_cell(ceiling, ".2f") for ceiling in source.ceilings.values()]
            for name, source in profile.sources.items()
        ),
    )
    for name, source in profile.sources.items():
        if source.fragmented:
            words = ", ".join(f"{word.word} ({word.tokens:.0f})" for word in source.fragmented[:_WORDS_SHOWN])
            print(f"Costliest words in {name}, with their tokens: {words}")
    print(f"\nTimes fewer tokens with split rule {profile.split} ({profile.split_reason}):")
    _print_table(
        ["new tokens", "MB", *profile.sources],
        (
            [f"{point.new_tokens:,}", _cell(point.megabytes, ".1f")]
            + [f"{ratio:.2f}" for ratio in point.times_fewer_tokens.values()]
            for point in profile.curve
        ),
    )
    size = profile.advice.new_tokens
    print(
        f"Recommended: --new-tokens {size}" if size else "Expansion is not worth it",
        profile.advice.reason + ".",
        sep=": ",
    )


def print_results(results: Json) -> None:
    print(f"{results['new_tokens']:,} new tokens. Split rule: {results['split']} ({results['split_reason']}).")
    print(describe_runtimes(results["runtimes"]))
    print("On held-out text, with bits per byte at each point (lower is better):")
    _print_table(
        ["source", "times fewer tokens", "base", "swap", "stage 1", "stage 2"],
        (
            [_label(name, source["kept"]), f"{source['times_fewer_tokens']:.2f}"]
            + [_cell(score, ".3f") for score in source["bits_per_byte"].values()]
            for name, source in results["sources"].items()
        ),
    )
    moved = (f"{name} {source['probability_moved_to_new_ids']:.1%}" for name, source in results["sources"].items())
    print(f"Probability that the swap moved to new ids: {', '.join(moved)}.")
    for name, stage in results["stages"].items():
        mixture = ", ".join(
            f"{each} {share:.0%} ({stage['passes'][each]:.2g} passes)" for each, share in stage["shares"].items()
        )
        print(f"{name}: {stage['steps']:,} steps in {stage['seconds'] / 60:.1f} min on {mixture}.")
        if stage["kept_step"] != stage["steps"]:
            print(f"{name} kept step {stage['kept_step']:,}: {stage['stopped_because'] or 'it validated best'}.")
    roles = {"base": "base", "final": "this model"}
    _print_checks(
        {
            label: {kind: {x: each[role] for x, each in results[kind].items()} for kind in _CHECKS}
            for role, label in roles.items()
        }
    )
    for note in results["notes"]:
        print(note)
    _print_verdict(results["verdict"])


def _print_verdict(verdict: Json) -> None:
    print(verdict["headline"], *verdict["findings"], sep="\n- ")


def _print_checks(scores: Json) -> None:
    """`scores` has the checks by model, then kind, then name."""

    def each(kind: str) -> list[tuple[str, str, Json]]:
        return [(model, name, found) for model, kinds in scores.items() for name, found in kinds[kind].items()]

    def choice_cells(found: Json) -> list[str]:
        chance, accuracy, normalised = (f"{found[key]:.1%}" for key in ("chance", "accuracy", "normalised_accuracy"))
        return [f"{found['items']:,}", chance, accuracy, "{:.1%} to {:.1%}".format(*found["interval"]), normalised]

    _print_table(
        ["model", "multiple choice", "items", "chance", "accuracy", "95% interval", "by loss a character"],
        (
            [model, prefix + name, *choice_cells(found)]
            for kind, prefix in {"tasks": "", "cloze": "cloze: "}.items()
            for model, name, found in each(kind)
        ),
    )
    _print_table(
        [
            "model",
            "writing",
            "looping",
            "in language",
            "valid UTF-8",
            "new tokens",
            "characters a token",
            "in real text",
        ],
        (
            [model, name, *(f"{found[key]:.0%}" for key in ("looping", "in_language", "valid_utf8", "new_token_share"))]
            + [f"{found[kind + 'characters_per_token']:.2f}" for kind in ("", "reference_")]
            for model, name, found in each("writing")
        ),
    )


def print_scores(scores: Json) -> None:
    _print_table(
        ["model", "source", "bytes", "tokens", "bits per byte"],
        (
            [model, source, f"{score['bytes']:,}", f"{score['tokens']:,}", f"{score['bits_per_byte']:.4f}"]
            for model, found in scores.items()
            for source, score in found["sources"].items()
        ),
    )
    _print_checks(scores)


def print_sweep(table: Json) -> None:
    rows = {arm: (each["status"], each["figures"]) for arm, each in table["arms"].items()}
    shown = (".bits_per_byte", ".accuracy")
    keys = list(dict.fromkeys(key for _, figures in rows.values() for key in figures if key.endswith(shown)))

    def cell(figure: Json | None) -> str:
        return f"{figure['mean']:.3f}" + (f" ±{figure['sd']:.3f}" if figure["sd"] else "") if figure else "-"

    _print_table(
        ["arm", "status", *keys],
        (
            [arm, status, *(cell(figures.get(key)) for key in keys)]
            for arm, (status, figures) in ({BASE_ROW: ("", table["base"])} | rows).items()
        ),
    )
    _print_verdict(table["verdict"])


def print_jobs(jobs: list[Json]) -> None:
    def cell(stage: Json | None) -> str:
        if not stage or stage["tokens"] == 0:
            return "-"
        return "shared" if stage["shared"] else "in passes" if stage["tokens"] is None else f"{stage['tokens']:,}"

    def lengths(job: Json) -> list[str]:
        return [cell(job["stages"].get(name)) for name in ("stage1", "stage2")]

    def flops(job: Json) -> float:
        return sum(stage["flops"] or 0 for stage in job["stages"].values() if not stage["shared"])

    _print_table(
        ["index", "arm", "seed", "status", "stage 1 tokens", "stage 2 tokens", "FLOPs"],
        (
            [*(str(job[key]) for key in ("index", "arm", "seed", "status")), *lengths(job), f"{flops(job):.2e}"]
            for job in jobs
        ),
    )
    left = [job for job in jobs if job["status"] != "done"]
    print(f"{len(left)} of {len(jobs)} jobs are left, with {sum(map(flops, left)):.2e} FLOPs of training.")
    for arm, error in {job["arm"]: job["error"] for job in jobs if job["error"]}.items():
        print(f"{arm} cannot run: {error}")


def print_speed(speed: Json) -> None:
    build = " ".join(speed["instruction_sets"]) or "no vector instructions"
    print(f"{speed['type']} at batch 1 on {speed['threads']} threads, in {speed['engine']} built with {build}.")
    if not any(name.startswith(("AVX2", "AVX512", "DOTPROD")) for name in speed["instruction_sets"]):
        print("That build lacks AVX2 and its like, so it may be far slower than one made for this CPU.")

    def compare(label: str, pair: Json, key: str, unit: float) -> list[str]:
        base, expanded = pair["base"][key], pair["expanded"][key]
        figures = (
            f"{each:,}" if isinstance(each, int) and unit == 1 else f"{each / unit:,.1f}" for each in (base, expanded)
        )
        return [label, *figures, _cell(expanded / base if base else None, ".2f")]

    rows = [compare(label, speed["models"], *row) for label, row in _MEMORY_ROWS.items()]
    for name, pair in speed["sources"].items():
        rows += [[], *(compare(f"{name}: {label}", pair, *row) for label, row in _SPEED_ROWS.items())]
    _print_table(["", "base", "expanded", "ratio"], rows)
    for name, pair in speed["sources"].items():
        reference, own = (
            pair["expanded"][key] / pair["base"]["reference_characters_per_second"]
            for key in ("reference_characters_per_second", "own_characters_per_second")
        )
        if reference < 1:
            print(f"{name} gains nothing, and is {1 - reference:.1%} slower.")
        elif own < USES_ITS_TOKENS * reference:
            print(
                f"{name}: the model's own output has only {own / reference:.0%} of the reference's characters a token."
            )


def print_plan(plan: Json) -> None:
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    print(f"{plan['parameters'] / 1e9:.3g}B parameters on {plan['devices']} of {plan['accelerator']} ({mesh}).")
    stages = plan["stages"].values()
    styles = {
        "trained_parameters": ",",
        "micro_batches": ",",
        "steps": ",",
        "tokens": ".3g",
        "flops": ".3g",
        "seconds_per_step": ".3g",
        "hours": ",.1f",
    }
    rows = [[key.replace("_", " "), *(_cell(stage[key], style) for stage in stages)] for key, style in styles.items()]
    for part in ("weights", "optimiser", "gradients", "activations", "total"):
        rows.append([f"GB a device: {part}", *(f"{stage['bytes_per_device'][part] / 1e9:.2f}" for stage in stages)])
    _print_table(["", *plan["stages"]], rows)
    cure = "does not fit in {} GB a device; add devices, or lower micro_batch_tokens or seq_len"
    verdict = ("fits in {} GB a device" if plan["fits"] else cure).format(round(plan["device_memory"] / 1e9))
    print(f"Times assume {plan['mfu']:.0%} MFU. By this estimate the run {verdict}.")
