"""Loads Hugging Face checkpoints into Megatron models, and describes how their parameters are sharded."""

from megarl.compat.megatron_hook import prepare_megatron_on_import

prepare_megatron_on_import()
