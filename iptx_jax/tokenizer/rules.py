"""Chooses a split rule, and writes it into the pre-tokenizer's regex."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import regex

from iptx_jax.errors import UserError
from iptx_jax.storage import Json
from iptx_jax.tokenizer import llama_cpp
from iptx_jax.tokenizer.splitting import GPT2_PATTERN, Splitter, pattern_of, split_step
from iptx_jax.tokenizer.vocabulary import Vocabulary, components

_LETTER = r"\p{L}"
_CLASS_OR_ESCAPE = regex.compile(r"\[(?:\\.|[^\]\\])*\]|\\p\{L\}|\\.")
_LETTER_RUN = regex.compile(r"(\[\\p\{L\}[^\]]*\]|\\p\{L\})\+\+?")
_PAGE = 128  # Unicode gives scripts blocks of this many code points, or a multiple.
_MIN_MARK_SHARE = 0.002  # Of a source's characters. Below it the script is only being quoted.
_LINES_TO_JUDGE_BY = 500
_MIN_MARK_GAIN = 1.1
_MAX_RUN_WORDS = 64  # Bounds what a regex engine must remember for one match.


@dataclass(frozen=True)
class SplitChoice:
    rule: str
    reason: str
    pre_tokenizer: Json | None


def marks_to_admit(splitter: Splitter, samples: Iterable[Sequence[str]]) -> str:
    """Every combining mark that the splitter cuts at, of the scripts in which some sample is written."""
    pages = set()
    for lines in samples:
        text = splitter.normalise("".join(lines))
        counts = Counter(ord(mark) // _PAGE for mark in regex.findall(r"[^\P{M}\ufe00-\ufe0f]", text))
        pages |= {page for page, count in counts.items() if count >= _MIN_MARK_SHARE * len(text)}
    characters = (chr(page * _PAGE + offset) for page in sorted(pages) for offset in range(_PAGE))
    return "".join(each for each in characters if unicodedata.category(each)[0] == "M" and splitter.cuts_at(each))


def _as_ranges(marks: str) -> str:
    points = set(map(ord, marks))
    firsts = sorted(point for point in points if point - 1 not in points)
    lasts = sorted(point for point in points if point + 1 not in points)
    return "".join(chr(a) if a == b else f"{chr(a)}-{chr(b)}" for a, b in zip(firsts, lasts, strict=True))


def _admit_marks(pattern: str, marks: str) -> str:
    """Makes the marks count as letters wherever the pattern speaks of letters."""
    letters = _LETTER + _as_ranges(marks)

    def widen(found: regex.Match) -> str:
        return f"[{letters}]" if found[0] == _LETTER else found[0].replace(_LETTER, letters)

    return _CLASS_OR_ESCAPE.sub(widen, pattern) if marks else pattern


def _join_words(pattern: str) -> str:
    """Lets a run of letters go on over single spaces. No old merge crosses one, so old text keeps its ids."""
    if "(?: " in pattern:
        return pattern
    return _LETTER_RUN.sub(lambda run: f"{run[1]}+(?: {run[1]}+){{0,{_MAX_RUN_WORDS}}}", pattern)


def _explicit_steps(vocabulary: Vocabulary) -> list[Json]:
    """The pre-tokenizer's steps, with ByteLevel's built-in regex written out where that changes nothing."""
    steps = []
    for step in components(vocabulary.pre_tokenizer):
        # With a prefix space, ByteLevel would put one before each word that an earlier step cut.
        if step["type"] == "ByteLevel" and step.get("use_regex", True) and not step["add_prefix_space"]:
            steps += [split_step(GPT2_PATTERN), {**step, "use_regex": False}]
        else:
            steps.append(step)
    return steps


def _cuts_letter_runs(step: Json) -> bool:
    return step["type"] == "Split" and bool(_LETTER_RUN.search(pattern_of(step)))


def rewrite(vocabulary: Vocabulary, marks: str, phrases: bool) -> Json | None:
    """The pre-tokenizer with the marks admitted and, if asked, words joined; None if it has no such regex."""
    steps = _explicit_steps(vocabulary)
    if not any(map(_cuts_letter_runs, steps)):
        return None
    for index, step in enumerate(steps):
        if _cuts_letter_runs(step):
            pattern = _admit_marks(pattern_of(step), marks)
            steps[index] = {**step, "pattern": {"Regex": _join_words(pattern) if phrases else pattern}}
    return {"type": "Sequence", "pretokenizers": steps}


def with_pre_tokenizer(vocabulary: Vocabulary, pre_tokenizer: Json | None) -> Vocabulary:
    changed = vocabulary.copy()
    changed.pre_tokenizer = pre_tokenizer
    return changed


def choose_split(
    vocabulary: Vocabulary,
    rule: str,
    samples: Sequence[list[str]],
    obstacle: str | None = None,
    widen: Callable[[Vocabulary, str, bool], Json | None] = rewrite,
) -> SplitChoice:
    """Resolves `rule` for the targets' sample lines. `obstacle` says why the runtime needs the base's rule."""
    unchanged, splitter = vocabulary.pre_tokenizer, Splitter(vocabulary)
    if rule == "keep":
        return SplitChoice("keep", "as asked", unchanged)
    if rule == "auto" and not samples:
        return SplitChoice("keep", "there is nothing to learn", unchanged)
    samples = [[splitter.normalise(line) for line in lines[:_LINES_TO_JUDGE_BY]] for lines in samples]
    marks = marks_to_admit(splitter, samples)
    if not marks and rule != "phrases":
        return SplitChoice("keep", "the base's rule does not cut this text at combining marks", unchanged)
    if not splitter.cuts_text:
        return SplitChoice(rule, "as asked", unchanged)
    rewritten = widen(vocabulary, marks, rule == "phrases")
    if rewritten is None:
        obstacle = "the base's rule is not a regex of the GPT-2, Llama 3, Qwen or LFM2 kind"
        if rule != "auto":
            raise UserError(f"--split {rule} is not possible: {obstacle}; use --split keep")
    if rule != "auto":
        return SplitChoice(rule, f"as asked, although {obstacle}" if obstacle else "as asked", rewritten)
    if obstacle:
        return SplitChoice("keep", f"the base's rule cuts words at combining marks, but {obstacle}", unchanged)
    widened = Splitter(with_pre_tokenizer(vocabulary, rewritten))
    gain = max(len(splitter.cut(*lines)) / len(widened.cut(*lines)) for lines in samples)
    if gain < _MIN_MARK_GAIN:
        return SplitChoice("keep", f"admitting combining marks would gain only {gain - 1:.0%}", unchanged)
    scripts = dict.fromkeys(unicodedata.name(mark).split()[0].title() for mark in marks)
    reason = f"the base's rule cuts at {', '.join(scripts)} marks, into up to {gain:.1f} times as many pieces"
    return SplitChoice("marks", reason, rewritten)


def choose_llama_cpp_split(vocabulary: Vocabulary, rule: str, samples: Sequence[list[str]]) -> SplitChoice:
    """Like `choose_split`, among the rules that llama.cpp has."""
    if rule == "phrases" and vocabulary.byte_level:
        raise UserError("llama.cpp has no split rule for phrases; use --split auto, or drop --runtime llama.cpp")
    if llama_cpp.has_cuts(vocabulary):
        choice = choose_split(vocabulary, rule, samples, widen=lambda *_: llama_cpp.MARKS_RULE)
    elif rule == "keep" or not vocabulary.byte_level:
        cure = "use --split auto" if vocabulary.byte_level else "drop --runtime llama.cpp"
        raise UserError(f"llama.cpp does not have the base's split rule; {cure}")
    else:
        choice = SplitChoice("marks", "llama.cpp does not have the base's rule", llama_cpp.MARKS_RULE)
    if choice.pre_tokenizer is llama_cpp.MARKS_RULE:
        return replace(choice, reason=f"{choice.reason}; llama.cpp's qwen35 rule takes its place")
    return choice
