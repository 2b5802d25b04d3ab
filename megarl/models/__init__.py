"""From a Hugging Face checkpoint to a Megatron model, and the table of how parameters are split."""

from megarl.compat.megatron import prepare_megatron

prepare_megatron()
