"""Seeded nonsense in several scripts, with the skewed word frequencies of real text."""

import json
import random

_SOUNDS = {
    "en": ("b c d f g h l m n p r s t th w st", "a e i o u ea ing er"),
    "hi": ("क ख ग च ज त द न प ब म य र ल व स ह", "ा ि ी ु ू े ै ो ं ्"),
    "th": ("ก ข ค ง จ ช ด ต ท น บ ป ม ย ร ล ว ส", "ั ิ ี ึ ุ ู ่ ้ า"),
    "vi": ("b ch đ gi h kh l m ng nh ph t tr v", "à á ạ ầ ế ệ ì ố ộ ơ ờ ú ườ ữ"),
    "ru": ("б в г д ж з к л м н п р с т", "а е и о у ы я"),
}


def documents(language, count=200, seed=0):
    consonants, vowels = (sounds.split() for sounds in _SOUNDS[language])
    lexicon = random.Random(language)
    words = [
        "".join(lexicon.choice(consonants) + lexicon.choice(vowels) for _ in range(lexicon.randint(1, 3)))
        for _ in range(400)
    ]
    draw, weights = random.Random(seed), [1 / rank for rank in range(1, len(words) + 1)]

    def clause():
        return ("" if language == "th" else " ").join(draw.choices(words, weights, k=draw.randint(3, 9)))

    return [f"{clause()}, {clause()} {draw.randint(1, 2000)}. {clause()}." for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return path
