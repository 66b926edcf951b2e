"""What the warm process imports, so that its forks need not."""

import gc
import importlib

for name in (
    "tensorherd.worker.shard.process",
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.integrations.moe",
):
    importlib.import_module(name)
# The collector writes to each object that it visits, which would give every fork its own copy of these pages.
gc.freeze()
