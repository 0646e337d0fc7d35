"""Times the input pipeline alone: building a token cache, then batches from it onto the devices.

python scripts/benchmark_input.py DATA/corpus/hi.jsonl.gz DATA/corpus/en.jsonl.gz
"""

import argparse
import tempfile
import time

import jax

from iptx_jax.adapt.batches import Mixture
from iptx_jax.adapt.cache import build_caches
from iptx_jax.adapt.corpus import Corpus
from iptx_jax.corpus.sources import open_sources
from iptx_jax.hub import model_folder
from iptx_jax.models.families import read_config
from iptx_jax.models.layout import choose_layout
from iptx_jax.settings import Hardware
from iptx_jax.tokenizer.folder import Tokenizer
from iptx_jax.workdir import locate

TOKENS = 2**22


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    folder, sources = (
        model_folder(arguments.model),
        open_sources({str(i): path for i, path in enumerate(arguments.paths)}),
    )
    tokenizer, layout = (Tokenizer(folder), choose_layout(Hardware(micro_batch_tokens=16384), read_config(folder)[1]))
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        caches = build_caches({locate(scratch) / source.name: source for source in sources}, tokenizer)
        print(f"building the cache: {sum(map(len, caches)) / (time.perf_counter() - started):,.0f} tokens/s")
        corpus = Corpus(sources, caches, tokenizer.start_id, tokenizer.end_id)
        for batch_size, seq_len in ((4, 256), (32, 1024), (16, 4096)):
            mixture, started = Mixture(corpus, 0, batch_size, seq_len, seed=0), time.perf_counter()
            for step in range(TOKENS // batch_size // seq_len):
                jax.block_until_ready(mixture.batch(step, layout))
            print(f"batches of {batch_size} by {seq_len}: {TOKENS / (time.perf_counter() - started):,.0f} tokens/s")


if __name__ == "__main__":
    main()
