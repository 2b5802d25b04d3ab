"""The blocks that layers are made of, such as attention or an MLP. Each block is one package.

- `__init__.py` describes the block: its shapes, parameters, layout rules, FLOPs and memory.
- `megatron.py` has its `MegatronBlock`, which gives the modules for training.
- `local.py` has its `LocalBlock`, the forward pass of the local engine.

The last two are imported only when a model is built, so `megarl check` works where Megatron does not load.
"""
