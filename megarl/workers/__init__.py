"""SPMD computation: the actor, the critic, the reference model and the hybrid engine."""

from megarl.compat.megatron import prepare_megatron

prepare_megatron()
