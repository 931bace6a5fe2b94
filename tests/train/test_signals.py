"""Real signals, to this process and to a child."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests import naive, tiny
from tests.runs import grpo, spread_reward
from trunkline.train import saving

OPTIONS = {"max_steps": 5, "num_iterations": 2, "beta": 0.1}


def check_resume():
    unbroken, resumed = grpo(**OPTIONS, output_dir="unbroken"), grpo(**OPTIONS)
    unbroken.train()
    resumed.train(True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize(("where", "saved"), [("sampling", 2), ("reward", 2), ("backward", 2), ("optimizer", 3)])
def test_ctrl_c_and_sigterm_save_and_exit(number, raised, where, saved):
    model, sent, handler = tiny.model(), [], signal.getsignal(number)

    def send(place):
        if place == where and trainer.state.global_step == 2 and not sent:
            sent.append(place)
            os.kill(os.getpid(), number)

    class Send(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            send("optimizer")

    def reward(**keywords):
        send("reward")
        return spread_reward(**keywords)

    trainer = grpo(model, reward, callbacks=[Send()], max_tokens_per_microbatch=25, **OPTIONS)
    model.model.norm.register_forward_hook(lambda *_: send("sampling"))
    model.model.norm.weight.register_hook(lambda _: send("backward"))
    with pytest.raises(raised):
        trainer.train()
    assert [path.name for path in Path("out").glob("checkpoint-*")] == [f"checkpoint-{saved}"]
    assert signal.getsignal(number) is handler
    unbroken, resumed = grpo(**OPTIONS, max_tokens_per_microbatch=25, output_dir="unbroken"), grpo(**OPTIONS)
    unbroken.train()
    resumed.train(True)
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def _die_while_saving():
    real = saving.save_state

    def save_state(state, stem):
        if "checkpoint-4" in str(stem):
            os.kill(os.getpid(), signal.SIGKILL)
        real(state, stem)

    saving.save_state = save_state
    grpo(**OPTIONS, save_strategy="steps", save_steps=1, save_total_limit=1).train()


def test_sigkill_during_a_save():
    child = multiprocessing.get_context("fork").Process(target=_die_while_saving)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert sorted(path.name for path in Path("out").glob("*checkpoint*")) == [".checkpoint-4.tmp", "checkpoint-3"]
    check_resume()
    assert not Path("out/.checkpoint-4.tmp").exists()


def test_a_worker_forked_by_a_reward_can_be_terminated():
    def reward(**keywords):
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(signal.getsignal(15) != signal.SIG_DFL)
        )
        worker.start()
        worker.join()
        codes.append(worker.exitcode)
        return spread_reward(**keywords)

    codes = []
    grpo(rewards=reward, max_steps=1).train()
    assert codes == [0]
