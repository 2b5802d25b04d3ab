"""The models that all ranks run together: the actor, the critic, the reference model and the teacher."""

from megarl.compat.megatron_hook import prepare_megatron_on_import

prepare_megatron_on_import()
