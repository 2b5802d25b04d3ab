"""SPMD computation: the actor, the critic, the reference model and the hybrid engine."""

from megarl.compat.megatron_hook import prepare_megatron_on_import

prepare_megatron_on_import()
