"""Draws the README's picture: one model-written sentence in four languages, coloured by token. It needs Chromium.

python scripts/draw_tokens.py HuggingFaceTB/SmolLM2-135M EXTENDED docs/tokens.png
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jinja2

from iptx_jax.hub import model_folder
from iptx_jax.report.pages import paint
from iptx_jax.report.tokens import token_groups
from iptx_jax.tokenizer.folder import Tokenizer

SENTENCES = {
    "English": "The library opens at nine every morning.",
    "Hindi": "पुस्तकालय हर सुबह नौ बजे खुलता है।",
    "Thai": "ห้องสมุดเปิดเก้าโมงเช้าทุกวัน",
    "Vietnamese": "Thư viện mở cửa lúc chín giờ mỗi sáng.",
}
PAGE = """<!doctype html><meta charset="utf-8">
<body style="font: 20px/2 sans-serif; margin: 14px 20px; color: #1c2430; background: white">
<table style="width: 100%; white-space: pre">
<tr align="left"><th><th>Before<th align="right">tokens<th style="padding-left: 2em">After<th align="right">tokens
{% for language, pair in rows.items() %}<tr><td style="color: #5b6675">{{ language }}</td>
{% for groups in pair %}<td style="padding-left: {{ 2 * loop.index0 }}em">
{%- for text, colour in paint(groups) %}<span style="background: {{ colour }}">{{ text }}</span>{% endfor -%}
</td><td align="right"><b>{{ groups | sum(1) }}</b></td>{% endfor %}{% endfor %}
</table>"""
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --hide-scrollbars"
FLAGS += " --disable-component-update --disable-sync --window-size=1120,250 --force-device-scale-factor=1.5"


def main(base: str, extended: str, out: str) -> None:
    tokenizers = [Tokenizer(model_folder(name)) for name in (base, extended)]
    rows = {language: [token_groups(text, each) for each in tokenizers] for language, text in SENTENCES.items()}
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch) / "page.html"
        page.write_text(jinja2.Template(PAGE, autoescape=True).render(rows=rows, paint=paint), encoding="utf-8")
        files = [f"--user-data-dir={scratch}", f"--screenshot={Path(out).resolve()}", page.as_uri()]
        subprocess.run(["chromium", *FLAGS.split(), *as_root, *files], check=True, capture_output=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
