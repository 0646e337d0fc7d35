"""Multiple choice, the cloze test, the health of writing, and the page that shows them."""

import html.parser
import json
import math

import pytest

import iptx_jax
from iptx_jax.cli import main
from iptx_jax.corpus.tasks import read_task
from iptx_jax.evaluate import choices, cloze, writing
from iptx_jax.evaluate.folder import open_model
from iptx_jax.models.decoding import Decoding
from iptx_jax.report.tokens import token_groups
from iptx_jax.report.verdict import judge_run, judge_sweep
from iptx_jax.tokenizer.folder import Tokenizer
from tests import builders, prose

ATTACK = '<script>alert("x")</script> =1+1 '


def write_task(path, count=24, seed=1):
    texts = [text.split() for text in prose.documents("hi", count, seed)]
    items = [
        {
            "context": " ".join(words[:-3]),
            "choices": [" ".join(words[-k:]) for k in (1, 3, 2)[: 2 + at % 2]],
            "label": at % 2,
        }
        for at, words in enumerate(texts)
    ]
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


@pytest.fixture(scope="module")
def checked_run(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checked")
    data = prose.write_jsonl(folder / "hi.jsonl", [ATTACK + text for text in prose.documents("hi")])
    config = tiny_config(data={"<i>hi": str(data)}, stage1={"steps": 60}, curve_points=2, checks={"samples": 4})
    (folder / "config.py").write_text(f"def get_config():\n    return {config!r}\n")
    flags = [
        "--config",
        folder / "config.py",
        "--task",
        write_task(folder / "words.jsonl"),
        "--workdir",
        folder / "run",
    ]
    assert main(["run", *map(str, flags)]) == 0
    return folder / "run"


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_each_choices_loss_is_what_transformers_gives(transformers, tmp_path, family):
    import torch

    model, items = (
        builders.write_reference_model(tmp_path, family, n_positions=512),
        read_task(write_task(tmp_path / "t.jsonl"), 20),
    )
    with open_model(tmp_path) as (decoder, tokenizer, layout):
        ours = choices.choice_losses(Decoding(decoder, tokenizer.size, layout), tokenizer, items, "")
    for item, losses in zip(items, ours, strict=True):
        context, *wholes = tokenizer.encode([item.context, *(f"{item.context} {each}" for each in item.choices)])
        for whole, loss in zip(wholes, losses, strict=True):
            ids, labels = torch.tensor([whole]), torch.tensor([[-100] * len(context) + whole[len(context) :]])
            assert loss == pytest.approx(model(ids, labels=labels).loss.item() * (len(whole) - len(context)), rel=1e-4)


@pytest.mark.exhaustive
def test_an_export_runs_in_lm_evaluation_harness_with_our_scores(checked_run, tmp_path):
    pytest.importorskip("lm_eval", reason="needs the `reference` extra")
    task = write_task(tmp_path / "task.jsonl", 60)
    theirs = builders.script("scripts/check_harness.py", checked_run / "model", task)
    (ours,) = iptx_jax.score([checked_run / "model"], tasks={"task": task}).values()
    for key, score in json.loads(theirs.stdout.splitlines()[-1].removeprefix("task"))["harness"].items():
        assert 0 < score < 1
        assert ours["tasks"]["task"][key] == pytest.approx(score)


def test_the_interval_is_wilsons():
    assert choices.interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe's first example, 1998.
    assert choices.interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_task_files_as_people_save_them_read_alike_and_mistakes_name_their_line(tmp_path):
    clean, untidy = write_task(tmp_path / "clean.jsonl"), tmp_path / "un tidy é.JSONL"
    records = [{key.title(): x for key, x in json.loads(line).items()} for line in clean.read_text().splitlines()]
    lines = [json.dumps(record | {"Label": str(record["Label"])}) for record in records]
    untidy.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert read_task(untidy, 100) == read_task(clean, 100)
    for line in ('{"context": "a", "choices": ["b", "c"], "label": 2}', '{"context": "a", "choices": ["b"]}', "{"):
        untidy.write_text(f"{lines[0]}\n{line}\n")
        with pytest.raises(iptx_jax.UserError, match="line 2"):
            read_task(untidy, 100)


def test_a_cloze_item_continues_real_text_with_a_word_that_it_does_not_give_away():
    texts = prose.documents("en")
    terms = sorted({word for text in texts for word in text.split() if word.isalpha()})
    items = cloze.cloze_items(cloze.terms_in(texts, terms), 200)
    assert len(items) == 200
    for context, options, label, _ in items:
        assert any(context + options[label] in text for text in texts)
        assert options[label].strip() not in context
        assert len(set(options)) == 4
    assert {item.label for item in items} == {0, 1, 2, 3}


def test_a_run_keeps_to_the_given_task_size_and_cloze_words(tiny_config, tmp_path, monkeypatch):
    words = sorted({word for text in prose.documents("hi") for word in text.split()})[::2]
    (terms := tmp_path / "terms.txt").write_text("\n".join(words), encoding="utf-8")
    checks = {"tasks": {"words": str(write_task(tmp_path / "task.jsonl"))}, "task_items": 5, "samples": 0}
    asked = []
    monkeypatch.setattr(
        "iptx_jax.results.score_choices", lambda *given: asked.append(given[2]) or choices.score_choices(*given)
    )
    iptx_jax.run(tmp_path / "run", tiny_config(checks=checks | {"cloze_items": 7, "cloze_terms": str(terms)}))
    assert list(map(len, asked)) == [5, 7, 5, 7]
    assert {choice.strip() for item in asked[1] for choice in item.choices} <= set(words)


def test_loops_other_languages_and_broken_bytes_are_noticed():
    texts = {name: prose.documents(name) for name in ("en", "hi", "vi")}
    languages, unseen = writing.Languages(texts), {name: prose.documents(name, 20, seed=1) for name in texts}
    for name in texts:
        assert [sum(languages.is_in(x, name) for x in unseen[other]) for other in texts] == [
            20 * (x == name) for x in texts
        ]
    assert not any(map(writing.loops, unseen["hi"]))
    assert writing.loops(unseen["hi"][0][:20] * 8)
    assert writing.is_utf8("कि".encode()[:-1])
    assert not writing.is_utf8("कि".encode()[1:])


def test_a_run_checks_the_base_and_the_model_and_eval_does_the_same(checked_run, tiny_model, corpus, capsys):
    results = builders.read(checked_run / "results.json")
    base, final = results["writing"]["<i>hi"].values()
    assert base["new_token_share"] == 0 < final["new_token_share"]
    assert final["characters_per_token"] > 1
    assert results["cloze"]["<i>hi"]["base"]["items"] == results["cloze"]["<i>hi"]["final"]["items"] > 0
    assert [point["tokens"] // 128 for point in results["curve"]] == [0, 20, 40, 60, 66]
    models, task = [str(tiny_model), str(checked_run / "model")], str(checked_run.parent / "words.jsonl")
    flags = ["--task", task, "--data", f"hi={corpus['hi']}", "--max-bytes", "2000", "--health"]
    assert main(["eval", *models, *flags, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out).values()
    assert [each["tasks"]["words"] for each in scores] == list(results["tasks"]["words"].values())
    assert all(each["cloze"]["hi"]["items"] and each["writing"]["hi"]["samples"] for each in scores)
    assert main(["eval", models[1], "--task", task]) == 0
    assert "95% interval" in capsys.readouterr().out


def test_the_verdict_names_what_went_wrong(checked_run):
    results = builders.read(checked_run / "results.json") | {"tasks": {}}
    for each in results["writing"].values():
        each["final"] = each["base"] = each["base"] | {"looping": 0, "characters_per_token": math.inf}
    for source in results["sources"].values():
        source["final_bits_per_byte"] = source["bits_per_byte"]["base"]
    assert judge_run(results)["headline"].startswith("The model is as good as the base")
    results["sources"]["en"]["final_bits_per_byte"] *= 1.05
    results["writing"]["<i>hi"]["final"] = results["writing"]["<i>hi"]["base"] | {"looping": 0.5}
    verdict = judge_run(results)
    assert verdict["headline"].startswith("The model is not ready")
    assert "en, which was to be kept, is 5.0% worse" in verdict["findings"][0]
    assert "50% of the samples for <i>hi loop" in verdict["findings"][1]


def test_an_arm_that_forgot_most_is_not_called_best(checked_run):
    def arm(target, kept):
        results = builders.read(checked_run / "results.json") | {"tasks": {}}
        for source in results["sources"].values():
            source["final_bits_per_byte"] = source["bits_per_byte"]["base"] * (kept if source["kept"] else target)
        return [results]

    arms = {"reckless": arm(0.5, 1.2), "bold": arm(0.6, 1.04), "timid": arm(0.7, 1.03)}
    assert "forgot least, bold is best" in judge_sweep(arms)["headline"]
    assert "had to, safe is best" in judge_sweep(arms | {"safe": arm(0.9, 1.01)})["headline"]


def test_the_page_needs_no_other_file_and_users_text_stays_text(checked_run):
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((checked_run / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "i", "link", "a"} & {tag for tag, _ in tags}
    assert [each["src"][:5] for _, each in tags if "src" in each] == ["data:"]
    text = "".join(texts)
    assert text.count(ATTACK) >= 4  # As prompts, and coloured by token before and after.
    headline = builders.read(checked_run / "results.json")["verdict"]["headline"]
    assert text.index(headline) < text.index("Compression")


def test_colours_never_cut_a_letter_and_count_every_token(tiny_model):
    tokenizer, text = Tokenizer(tiny_model), "the किताब ที่"
    groups = token_groups(text, tokenizer)
    assert [part for part, _ in groups][-5:] == ["कि", "ता", "ब", " ", "ที่"]
    assert sum(count for _, count in groups) == len(tokenizer.encode([text])[0])
