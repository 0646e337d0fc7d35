import sys

from iptx_jax.cli import main

sys.exit(main())
