"""On several ranks: trains on saved rollouts for each scenario, and keeps what every rank ends up with."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

import megarl
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh, world_size
from megarl.models.placement import Placement, ShardOwners, checkpoint_placement
from megarl.resharding.transfer import ShardedWeights
from megarl.rollout.saved import load_rollout, step_file
from megarl.rollout.store import open_store
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import resolve


def assemble(model, tensors):
    """Whole tensors. A rank prefers its own copy of anything, so replicas that drift apart show."""
    mesh, placements = (
        model.mesh,
        [model.placement, checkpoint_placement(model.source.architecture, range(model.mesh.size))],
    )
    if model.source.adapter:
        placements[1] = model.source.adapter.whole(range(mesh.size))
    elif isinstance(model, megarl.Critic):
        placements = list(map(without_output_layer, placements))
    weights = ShardedWeights(placements[0], tensors, torch.float32, mesh.job, 20_000)

    def fresh(shards):
        return {shard.name: torch.full(shard.shape, torch.nan, dtype=weights.dtype) for shard in shards}

    whole = {
        name.partition(".")[2]: tensor.clone() for name, tensor in tensors.items() if "value_head" in name
    }
    whole = mesh.gather(whole)[-1] | whole
    for bucket in weights.stream(placements[1], fresh):
        whole |= bucket
    return whole


def without_output_layer(placement):
    def kept(shards):
        return tuple(
            shard for shard in shards if not shard.name.endswith(("output_layer.weight", "lm_head.weight"))
        )

    return Placement(tuple(ShardOwners(kept(owner.shards), owner.ranks) for owner in placement.owners))


def record_gradients(actor, into):
    step = actor.optimizer.step

    def recording_step():
        for module in actor.optimizer.modules:  # each DP rank has the sum of its own part only
            for buffer in [*module.buffers, *module.expert_parallel_buffers]:
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    parts = list(bucket.grad_data.chunk(group.size()))
                    dist.all_gather(parts, parts[group.rank()].clone(), group=group)
        into.append(
            assemble(actor, {name: p.main_grad for name, p in actor.parameters.items() if p.requires_grad})
        )
        return step()

    actor.optimizer.step = recording_step


@torch.no_grad()
def whole_logits(actor, batch):
    """On the last stage. The product never holds these, so they are made from its hidden states."""
    from megatron.core import parallel_state  # only once megarl has prepared it for the CPU

    if actor.tower_work:
        actor.tower_work.encode(batch, [m for update in batch.updates for m in update.micro_batches], 0)
    if not actor.stages[-1].post_process:
        actor._run(
            [micro for update in batch.updates for micro in update.micro_batches], None, backward=False
        )
        return None
    weight, layout = actor.stages[-1].output_weight, actor.mesh.layout
    logits = torch.zeros(len(batch.episode), layout.tp, len(weight))

    def record(micro, hidden):
        logits[micro.slots, actor.mesh.at.tp] = hidden @ weight.T

    actor._run([micro for update in batch.updates for micro in update.micro_batches], record, backward=False)
    dist.all_reduce(logits, group=parallel_state.get_tensor_and_context_parallel_group())
    cap = actor.source.architecture.logit_cap
    return (cap * (logits / cap).tanh() if cap else logits).flatten(1)


def return_of_episode(experience, config):
    return experience.returns[experience.batch.episode]


def advantage_as_loss(tokens, config):
    return tokens.advantages + 0 * tokens.logprobs


def play(config, source, mesh, store):
    actor = megarl.Actor(source, config.model, config.train, mesh)
    reference = megarl.Policy(source, config.model, mesh) if config.algorithm.kl_coef else None
    result = {"gradients": [], "metrics": [], "logprobs": [], "at": vars(mesh.at), "work": [], "images": []}
    record_gradients(actor, result["gradients"])
    algorithm, critic, result["critic_gradients"] = megarl.Algorithm(config), None, []
    if algorithm.needs_critic:
        critic = megarl.Critic(source, config.model, config.train, config.critic, mesh)
        record_gradients(critic, result["critic_gradients"])
    tolerance = 1e-4 if config.model.dtype == "float32" else 0.1
    for step in range(1, config.train.steps + 1):
        with store.files(str(step)) as files:
            saved = load_rollout(
                step_file(Path(config.rollout.replay), step), source.architecture.vocab, source.vision
            )
            infos = [info for each in files.write(str(mesh.rank), saved.groups) for info in each]
            batch = actor.prepare(files.rollout(infos, config.rollout.temperature), algorithm)
        if step == 1:
            result["logits"] = whole_logits(actor, batch)
        result["logprobs"].append(actor.logprobs(batch))
        result["work"].append([micro.trees.size for micro in batch.updates[0].micro_batches])
        packs = [micro.trees.images for update in batch.updates for micro in update.micro_batches]
        result["images"].append(len({span.image for packed in packs if packed for span in packed.spans}))
        experience = algorithm.observe(batch, actor, reference, critic and critic.values(batch))
        metrics = (
            critic.learn(batch, algorithm.value_objective(experience, config.critic.clip)) if critic else {}
        )
        result["metrics"].append(
            metrics
            | actor.learn(
                experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
            )
        )
        torch.testing.assert_close(actor.old_logprobs(batch), result["logprobs"][-1], rtol=0, atol=tolerance)
        for action in ("offload", "restore"):
            for memory in actor.memories + (critic.memories if critic else []):
                getattr(memory, action)()
    result["bytes"] = [memory.resident_bytes for memory in actor.memories]
    return result | {"weights": assemble(actor, actor.parameters)}


def main(folder):
    with ExitStack() as stack:
        mesh = None
        for name, arguments in json.loads((folder / "scenarios.json").read_text()).items():
            config = megarl.load_config(arguments)
            source = open_source(config)
            config = resolve(config, source, world_size(), on_cuda=False)
            if mesh is None:
                mesh = stack.enter_context(open_mesh(Layout.of(config.parallel, world_size())))
                store = stack.enter_context(open_store(str(folder), folder, mesh.job))
            torch.save(play(config, source, mesh, store), folder / f"{name}-{mesh.rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
