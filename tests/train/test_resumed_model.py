"""A resume refuses another model, adapter or method and names the difference. The same model resumes from anywhere."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig
from transformers import AutoModelForSequenceClassification

from tests import naive, tiny
from tests.faults.drills import contents
from tests.runs import OPTIONS, ROWS, grpo, preference, sft, spread_reward
from trunkline import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, SFTConfig, TrunklineError
from trunkline._util.files import checksum
from trunkline.maths.stats import mean
from trunkline.methods.method import Loss, Update
from trunkline.methods.offline import Offline
from trunkline.trainers.offline import OfflineTrainer

TEXTS = [{"text": text} for text in ("Rain is wet.", "The sun is hot.", "Snow is cold.")]
SAVING = {"save_strategy": "steps", "save_steps": 1}


def run(model=None, adapter=None, **options):
    options = {"max_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 1} | SAVING | options
    return sft(TEXTS, model, arguments={"peft_config": adapter}, **options)


def lora(**settings):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)


def nudged():
    """Differs from `tiny.model()` in one value, whose sign stays."""
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[7, 3] *= 1.05
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def without_the_newer_records(checkpoint, **changes):
    state, manifest = Path(checkpoint, "run_state.json"), Path(checkpoint, "manifest.json")
    stored, listing = json.loads(state.read_text()), json.loads(manifest.read_text())
    state.write_text(json.dumps({k: v for k, v in stored.items() if k not in ("identity", "tokens")} | changes))
    listing["files"][state.name] = checksum(state)
    manifest.write_text(json.dumps(listing))


def assert_refused(trainer, message):
    files, weights = contents(), naive.weights(trainer.model).clone()
    with pytest.raises(TrunklineError, match=message):
        trainer.train("out/checkpoint-1")
    assert contents() == files and torch.equal(naive.weights(trainer.model), weights)


def test_an_adapter_refuses_every_other_base_and_setting():
    run(adapter=lora()).train()
    for model, adapter, message in [
        (nudged(), lora(), r"frozen weights \(.*layers.1.mlp.up_proj.weight\)"),
        (tiny.model(seed=1).half(), lora(), "frozen weights"),
        (tiny.model(tie_word_embeddings=True), lora(), "frozen weights"),
        (tiny.model(rope_theta=5.0), lora(), r"rope_parameters .*10000.0.* -> .*5.0"),
        (None, lora(target_modules=["q_proj"]), r"target_modules .* not training 4 tensors, such as .*v_proj"),
        (None, lora(target_modules=["q_proj", "k_proj"]), r"not training .*v_proj.* also training .*k_proj"),
        (None, lora(layers_to_transform=[0]), r"layers_to_transform None -> \[0\]"),
        (None, lora(modules_to_save=["lm_head"]), r"also training .*lm_head"),
        (None, lora(r=4), "r 2 -> 4"),
        (None, lora(lora_alpha=3), "lora_alpha 8 -> 3"),
        (None, lora(use_rslora=True), "use_rslora False -> True"),
        (None, IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "peft_type 'LORA' -> 'IA3'"),
        (None, None, "peft_type 'LORA' -> None"),
    ]:
        assert_refused(run(model, adapter), message)


def test_a_base_with_another_buffer_is_another_base():
    def biased(value):
        model = tiny.model()
        model.model.layers[0].mlp.register_buffer("router_bias", torch.full((4,), value))
        return model

    run(biased(1.0), lora()).train()
    assert_refused(run(biased(2.0), lora()), "frozen weights .*router_bias")


def test_a_full_model_refuses_every_other_model():
    run().train()
    for model, options, message in [
        (nudged(), {}, r"starting weights \(model.layers.1.mlp.up_proj.weight\)"),
        (tiny.model(rms_norm_eps=0.1), {}, "rms_norm_eps 1e-06 -> 0.1"),
        (tiny.model("mistral-sliding"), {}, "architecture 'LlamaForCausalLM' -> 'MistralForCausalLM'"),
        (None, {"num_layers_unfrozen": 1}, "not training .*embed_tokens"),
    ]:
        assert_refused(run(model, **options), message)


@pytest.mark.parametrize("adapted", [False, True])
def test_the_same_model_resumes_from_wherever_it_is(adapted):
    def build(model, with_adapter=adapted, **options):
        return run(model, lora() if with_adapter else None, max_steps=3, **options)

    unbroken = build(saved(tiny.model(), "base"))
    unbroken.train()
    expected = naive.weights(unbroken.model).clone()
    unbroken.save_model("exported")
    shutil.copytree("base", "moved")
    models = [("moved", adapted), (tiny.model(), adapted), (unbroken.model, False)]
    models += [(f"out/checkpoint-{step}", False) for step in (1, 2)]
    for at, (model, with_adapter) in enumerate(models):
        resumed = build(model, with_adapter, output_dir=f"again{at}")
        resumed.train("out/checkpoint-1")
        assert torch.equal(naive.weights(resumed.model), expected), model
    assert build("base", output_dir="from-the-last").train(f"again{at}/checkpoint-2").global_step == 3
    assert build("exported", False, output_dir="extended").train("out/checkpoint-3").global_step == 3


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3-moe", "t5"])
def test_a_config_is_the_same_after_it_has_been_saved(family):
    grpo(tiny.model(family), **SAVING).train()
    assert grpo("out/checkpoint-1", output_dir="again").train("out/checkpoint-1").global_step == 2


@pytest.mark.parametrize("first", ["float32", "bfloat16", "float16"])
def test_the_dtype_of_loading_and_the_spelling_of_targets_may_change(first):
    base = saved(tiny.model(), "base")
    run(base, lora(), model_init_kwargs={"dtype": first}, max_steps=1).train()
    for dtype in {"float32", "bfloat16", "float16"} - {first}:
        resumed = run(base, lora(target_modules=r".*\.[qv]_proj"), model_init_kwargs={"dtype": dtype}, output_dir=dtype)
        assert resumed.train("out/checkpoint-1").global_step == 2


@pytest.mark.parametrize("adapted", [False, True])
def test_a_head_and_embeddings_that_a_script_starts_at_random_are_no_other_model(adapted):
    def build(seed, **options):
        torch.manual_seed(seed)
        model = AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
        model.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
        return preference("Reward", model=model, arguments={"peft_config": lora() if adapted else None}, **options)

    saved(tiny.model(), "base")
    unbroken, resumed = build(1, **SAVING), build(2, output_dir="again")
    unbroken.train()
    resumed.train("out/checkpoint-1")
    assert resumed.state.log_history[-2]["loss"] == unbroken.state.log_history[-2]["loss"]


def test_another_reference_is_refused():
    def build(reference, **options):
        return preference("DPO", arguments={"ref_model": reference}, **SAVING | options)

    build(tiny.model(seed=1), sync_ref_model=True).train()
    for reference, options, message in [
        (tiny.model(seed=2), {"sync_ref_model": True}, "The reference is not the one"),
        (tiny.model(seed=1, rms_norm_eps=0.1), {"sync_ref_model": True}, r"ref_model \(rms_norm_eps 1e-06 -> 0.1"),
        (tiny.model(seed=1), {}, "stop syncing"),
    ]:
        with pytest.raises(TrunklineError, match=message):
            build(reference, **options).train(True)


@pytest.mark.parametrize("losses", [("sigmoid", "simpo"), ("simpo", "sigmoid")])
def test_a_loss_cannot_add_or_drop_the_reference(losses):
    preference("DPO", loss_type=losses[0], **SAVING).train()
    with pytest.raises(TrunklineError, match="add or drop the reference"):
        preference("DPO", loss_type=losses[1]).train(True)


def test_other_heads_are_refused():
    def build(critic):
        options = {name: value for name, value in OPTIONS.items() if name != "num_generations"}
        args = PPOConfig(**options | SAVING | {"max_steps": 1})
        return PPOTrainer(tiny.model(), spread_reward, args, ROWS, None, tiny.tokenizer(), value_model=critic)

    build(tiny.model()).train()
    assert_refused(build(None), "not training .*heads.value.backbone")
    assert_refused(build(tiny.model(rms_norm_eps=0.1)), "value_model.rms_norm_eps")


def test_a_checkpoint_without_the_record_resumes_and_refuses_fewer_targets():
    unbroken = run(adapter=lora())
    unbroken.train()
    without_the_newer_records("out/checkpoint-1")
    assert_refused(run(adapter=lora(target_modules=["q_proj"])), "has 8 tensors, and this run's has 4.*target_modules")
    assert_refused(run(tiny.model(seed=1), lora()), "frozen weights")
    resumed = run(adapter=lora())
    resumed.train("out/checkpoint-1")
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


@dataclass(kw_only=True)
class FocalConfig(SFTConfig):
    gamma: float = 2.0


class Sharpened(Offline):
    """With `own_method`, it is written as the first release's manual said."""

    def update(self, examples):
        samples = [sample for example in examples for sample in example]
        return Update(samples, lambda scores: Loss(-scores.logprobs.sum(), {"nll": mean(-scores.logprobs)}), count=1)


def own_method(config):
    class Trainer(OfflineTrainer):
        config_class, kind = config, "sft"

        def __init__(self):
            self._open(tiny.model(), config("out", max_steps=2, use_cpu=True, **SAVING), tiny.tokenizer())
            data = self._read(TEXTS, None)
            self._method = Sharpened(self._feed(data.train), 1)
            self._load(self._longest(data))
            self._start(data, None, (None, None))

    return Trainer()


def recorded_method(trainer):
    trainer.train()
    trainer.save_model()
    [name] = {
        json.loads(Path("out", f).read_text())["method"] for f in ("run_config.json", "checkpoint-1/run_state.json")
    }
    assert f"trained with {name}" in Path("out/README.md").read_text()
    return name


@pytest.mark.parametrize(("config", "name"), [(FocalConfig, "Focal"), (SFTConfig, "Sharpened")])
def test_a_users_method_is_recorded_under_its_own_name(config, name):
    assert recorded_method(own_method(config)) == name
    assert_refused(run(), f"written by {name}, and this run is SFT")
    without_the_newer_records("out/checkpoint-1", method="SFT")
    assert own_method(config).train("out/checkpoint-1").global_step == 2


def test_a_users_method_does_not_resume_the_one_that_it_derives_from():
    run().train()
    assert_refused(own_method(FocalConfig), "written by SFT, and this run is Focal")


def test_subclasses_that_only_add_to_a_method_keep_its_name():
    @dataclass(kw_only=True)
    class ScriptConfig(GRPOConfig):
        note: str = ""

    class SFTTrainer(GRPOTrainer):  # a name that must not mislead
        pass

    trainer = SFTTrainer(tiny.model(), spread_reward, ScriptConfig(**OPTIONS | SAVING), ROWS, None, tiny.tokenizer())
    assert recorded_method(trainer) == "GRPO"
    assert grpo().train("out/checkpoint-1").global_step == 2
