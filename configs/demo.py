"""The built-in demonstration, as a starting point for a config of your own.

iptx run --config configs/demo.py --workdir runs/demo
"""

from ml_collections import ConfigDict

from iptx_jax import demo_config


def get_config() -> ConfigDict:
    return demo_config()
