"""Runs consecutive layers of a transformers model. `stage` is the way in, and pyproject.toml orders the parts."""

import os

# transformers would otherwise fetch compiled kernels from the Hub and run them.
os.environ["USE_HUB_KERNELS"] = "0"
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
