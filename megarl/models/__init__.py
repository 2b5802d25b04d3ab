"""From a Hugging Face checkpoint to a Megatron model, and the table of how parameters are split."""

from megarl.compat.megatron_hook import prepare_megatron_on_import

prepare_megatron_on_import()
