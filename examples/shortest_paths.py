"""Learns shortest paths on a random graph with PPO, ILQL or RFT. This is the Decision Transformer paper's toy task.

    python examples/shortest_paths.py ilql

Each node is a letter, and each letter is one token. The prompt is a start node, and the reply is a walk that should
reach the goal, "a", in as few steps as possible. The model sees only random walks, never the graph itself. Nothing is
downloaded.
"""

import argparse
import string
import time
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback, set_seed

from trunkline import ILQLConfig, ILQLTrainer, PPOConfig, PPOTrainer, RFTConfig, RFTTrainer, SFTConfig, SFTTrainer

NODES, GOAL = string.ascii_lowercase[:21], "a"
STARTS = NODES[1:]
EDGE_CHANCE, MAX_STEPS, WALKS = 0.1, 10, 1000
MAX_CHANCE = 0.35  # the highest mean optimality that a graph's random walks may have
EVAL_SAMPLES = 16  # the number of walks sampled from each start node


class Graph:
    """A random graph in which every node can reach the goal in under `MAX_STEPS`, but random walks score badly."""

    def __init__(self, seed):
        self.random, self.chance = np.random.default_rng(seed), 1.0
        while self.chance > MAX_CHANCE:
            self.edges = {a: [b for b in NODES if b != a and self.random.random() < EDGE_CHANCE] for a in STARTS}
            self.distance = {GOAL: 0}
            for steps in range(1, MAX_STEPS):
                near = [node for node in STARTS if any(after in self.distance for after in self.edges[node])]
                self.distance = dict.fromkeys(near, steps) | self.distance
            if len(self.distance) == len(NODES):
                self.walks = [self.random_walk() for _ in range(WALKS)]
                self.chance = np.mean([walk["reward"] for walk in self.walks])

    def random_walk(self):
        walk = str(self.random.choice(list(STARTS)))
        while walk[-1] != GOAL and len(walk) <= MAX_STEPS:
            walk += self.random.choice(self.edges[walk[-1]])
        return {"prompt": walk[0], "completion": walk[1:], "reward": self.optimality(walk)}

    def optimality(self, walk):
        """Returns 1 for a shortest path, falling to 0 at `MAX_STEPS`. An invalid or unfinished walk also gets 0."""
        steps = len(walk) - 1
        if walk[-1] != GOAL or steps > MAX_STEPS or any(b not in self.edges.get(a, ()) for a, b in pairwise(walk)):
            return 0.0
        return (MAX_STEPS - steps) / (MAX_STEPS - self.distance[walk[0]])

    def reward(self, prompts, completions, **_):
        return [self.optimality(start + rest) for start, rest in zip(prompts, completions, strict=True)]


class Curve(TrainerCallback):
    """Prints the mean optimality over all start nodes during training, for sampled and for greedy walks."""

    def __init__(self, trainer, graph, every):
        self.trainer, self.graph, self.every, self.points = trainer, graph, every, {}

    def on_train_begin(self, args, state, control, **_):
        self.measure(state.global_step)

    def on_step_end(self, args, state, control, **_):
        if state.global_step % self.every == 0 or state.global_step == state.max_steps:
            self.measure(state.global_step)

    def measure(self, step):
        sampled, greedy = self.points[step] = self.optimality(EVAL_SAMPLES), self.optimality(1, temperature=0)
        if self.trainer.is_world_process_zero():
            print(f"step {step:>4}  sampled {sampled:.3f}  greedy {greedy:.3f}", flush=True)

    def optimality(self, count, **options):
        replies = self.trainer.generate(list(STARTS), count, **options)
        return float(np.mean(self.graph.reward(np.repeat(list(STARTS), count), replies)))


def untrained(seed):
    vocabulary = {token: at for at, token in enumerate([*NODES, "<end>"])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    sizes = {"vocab_size": len(vocabulary), "n_positions": 16, "n_embd": 64, "n_layer": 2, "n_head": 4}
    set_seed(seed)
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=tokenizer.eos_token_id)), tokenizer


def imitate(model, tokenizer, walks, common):
    """Fine-tunes on the random walks, because PPO and RFT need a policy that sometimes reaches the goal."""
    config = SFTConfig(**common, max_steps=150, per_device_train_batch_size=64, learning_rate=3e-3)
    SFTTrainer(model, config, train_dataset=walks, processing_class=tokenizer).train()


def ppo(model, tokenizer, graph, common):
    imitate(model, tokenizer, graph.walks, common)
    sizes = {"max_steps": 200, "prompts_per_step": len(STARTS), "num_generations": 8, "max_new_tokens": MAX_STEPS}
    config = PPOConfig(**common, **sizes, learning_rate=5e-4, init_kl_coef=0.01)
    return PPOTrainer(model, graph.reward, config, [{"prompt": start} for start in STARTS], None, tokenizer), 40


def rft(model, tokenizer, graph, common):
    imitate(model, tokenizer, graph.walks, common)
    sizes = {"max_steps": 200, "per_device_train_batch_size": 32, "max_new_tokens": MAX_STEPS}
    config = RFTConfig(**common, **sizes, learning_rate=1e-3, start_percentile=0.95, end_percentile=1.0)
    return RFTTrainer(model, graph.reward, config, [{"prompt": start} for start in STARTS], None, tokenizer), 40


def ilql(model, tokenizer, graph, common):
    sizes = {"max_steps": 400, "per_device_train_batch_size": 64, "max_new_tokens": MAX_STEPS}
    maths = {"tau": 0.8, "alpha": 0.5, "cql_scale": 0.02, "beta": 1, "advantage_beta": 10}
    config = ILQLConfig(**common, **sizes, learning_rate=3e-3, **maths)
    return ILQLTrainer(model, config, graph.walks, None, tokenizer), 80


METHODS = {"ppo": ppo, "ilql": ilql, "rft": rft}


def run(method, seed=0, output_dir="shortest_paths", max_steps=None):
    """Trains with `method`, and returns the sampled and the greedy optimality at each measured step."""
    graph = Graph(seed)
    common = {"output_dir": output_dir, "seed": seed, "use_cpu": True, "save_strategy": "no", "logging_strategy": "no"}
    trainer, every = METHODS[method](*untrained(seed), graph, common | {"disable_tqdm": True})
    if trainer.is_world_process_zero():
        print(f"The random walks have an optimality of {graph.chance:.3f}.")
    trainer.args.max_steps = max_steps or trainer.args.max_steps
    trainer.add_callback(curve := Curve(trainer, graph, every))
    trainer.train()
    return curve.points


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--seed", type=int, default=0, help="Seeds the graph, the walks and the training.")
    parser.add_argument("--output_dir", default="shortest_paths")
    parser.add_argument("--max_steps", type=int, help="The number of steps: by default 400 for ILQL, or else 200.")
    start = time.process_time()
    run(**vars(parser.parse_args()))
    print(f"{time.process_time() - start:.0f} s of CPU time.")
