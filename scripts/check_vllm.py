"""Checks that vLLM gives an export's ids and greedy output, as iptx does. Nothing leaves this machine.

    python scripts/check_vllm.py runs/chat/model --vllm-python vllm-env/bin/python --text news.txt

Run it where iptx_jax is installed. vLLM pins its own PyTorch, so it gets an environment of its own, in which this
file runs again. docs/shipping.md says how to make one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Without the first two, vLLM contacts outside hosts.
OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
SMALL_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
PROMPTS_A_TEXT = 3
PROMPT_CHARACTERS = 80
NEW_TOKENS = 24


def answer_in_vllm(exchange: Path) -> None:
    from vllm import LLM, SamplingParams

    job = json.loads(exchange.read_text())
    model = LLM(job["model"], dtype=job["dtype"], max_model_len=512, enforce_eager=True)
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    outputs = [(model.generate if isinstance(each, str) else model.chat)(each, greedy)[0] for each in job["prompts"]]
    answer = {
        "ids": model.get_tokenizer()(job["lines"], add_special_tokens=False).input_ids,
        "outputs": [[output.prompt_token_ids, list(output.outputs[0].token_ids)] for output in outputs],
    }
    exchange.write_text(json.dumps(answer))


def ask_vllm(python: str, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch) / "exchange.json"
        exchange.write_text(json.dumps(job))
        environment = SMALL_CPU | dict(os.environ) | OFFLINE
        subprocess.run([python, __file__, "--inside-vllm", exchange], env=environment, stdout=sys.stderr, check=True)
        return json.loads(exchange.read_text())


def main() -> int:
    import iptx_jax
    from iptx_jax.corpus.held_out import sample_text
    from iptx_jax.corpus.sources import open_sources
    from iptx_jax.tokenizer.chat import read_template
    from iptx_jax.tokenizer.folder import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--vllm-python", required=True, help="the interpreter that has vLLM")
    parser.add_argument("--text", nargs="+", required=True, help="files to take lines and prompts from")
    parser.add_argument("--dtype", default="float32", help="vLLM's; in a narrower one, near ties may fall otherwise")
    arguments = parser.parse_args()
    texts = [sample_text(open_sources({"text": path})[0], 1_000_000) for path in arguments.text]
    lines = [line for text in texts for line in text]
    prompts: list[Any] = [line[:PROMPT_CHARACTERS] for text in texts for line in text[:PROMPTS_A_TEXT]]
    if read_template(arguments.model):
        prompts += [[{"role": "user", "content": prompt}] for prompt in prompts]
    job = {"model": str(arguments.model), "dtype": arguments.dtype, "lines": lines, "prompts": prompts}
    theirs, tokenizer = ask_vllm(arguments.vllm_python, job), Tokenizer(arguments.model)

    same_ids = sum(ours == ids for ours, ids in zip(tokenizer.encode(lines), theirs["ids"], strict=True))
    same_outputs = 0
    for prompt, (prompt_ids, ids) in zip(prompts, theirs["outputs"], strict=True):
        ours = iptx_jax.generate(arguments.model, prompt, NEW_TOKENS)
        same_outputs += (ours.prompt_ids, ours.ids) == (prompt_ids, [x for x in ids if x not in tokenizer.stop_ids])
    print(f"The same ids on {same_ids:,} of {len(lines):,} lines.")
    print(f"The same greedy output on {same_outputs} of {len(prompts)} prompts.")
    return int(same_ids < len(lines) or same_outputs < len(prompts))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside-vllm"]:
        answer_in_vllm(Path(sys.argv[2]))
    else:
        sys.exit(main())
