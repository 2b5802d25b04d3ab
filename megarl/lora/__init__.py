"""LoRA: the choice of targets, PEFT's files, and the adapter's modules in a Megatron model."""
