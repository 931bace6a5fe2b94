"""The flags of `swift rlhf`, as data. A flag that is in no table here means what it does in `trunkline grpo`."""

from typing import Any

from trunkline.config.options import Foreign
from trunkline.config.unsupported_options import refused

DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 1,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "logging_steps": 5,
    "logging_first_step": True,
    "data_seed": 42,
    "skip_bad_rows": True,
    "truncation_strategy": "left",
}
GRPO_DEFAULTS: dict[str, Any] = {
    "beta": 0.04,
    "loss_type": "grpo",
    "use_bias_correction_kl": False,
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.9,
    "vllm_gpu_memory_utilization": 0.9,
}
LEARNING_RATES = {"lora": 1e-4, "full": 1e-5}

RENAMED = {
    "max_length": "max_prompt_length",
    "max_new_tokens": "max_completion_length",
    "response_length": "max_completion_length",
    "stop_words": "stop_strings",
    "streaming": "dataset_streaming",
    "train_dataloader_shuffle": "shuffle_dataset",
    "dataset_shuffle": "shuffle_dataset",
    "off_policy_sequence_mask_delta": "off_policy_mask_threshold",
    "vllm_max_model_len": "vllm_max_model_length",
    "wandb_log_unique_prompts": "log_unique_prompts",
}

# These cannot change a result here.
NO_EFFECT = (
    *("offload_model", "offload_optimizer", "move_model_batches", "gc_collect_after_offload"),
    *("enable_flattened_weight_sync", "dataset_num_proc", "load_from_cache_file", "lazy_tokenize", "download_mode"),
    *("padding_free", "padding_side", "use_logits_to_keep", "attn_impl", "experts_impl", "check_model"),
    *("log_entropy", "log_rollout_offpolicy_metrics", "val_dataset_shuffle", "acc_strategy", "ignore_args_error"),
    *("model_type", "ref_model_type", "reward_model_type", "model_author", "model_name"),
    *("freeze_vit", "freeze_aligner", "vit_gradient_checkpointing", "vit_lr", "aligner_lr", "max_pixels"),
    # The colocated engine keeps vLLM's own defaults.
    *("vllm_enable_prefix_caching", "vllm_enforce_eager", "vllm_max_num_seqs", "vllm_disable_custom_all_reduce"),
    *("vllm_disable_cascade_attn", "vllm_limit_mm_per_prompt", "vllm_mm_processor_cache_gb", "vllm_use_async_engine"),
    *("vllm_enable_lora", "vllm_max_lora_rank", "vllm_server_pass_dataset"),
)
NO_EFFECT_PREFIXES = ("lmdeploy_", "swanlab_")

_TEMPLATE = "prompts are rendered by the model's own chat template"
_SERVE = "give it to vllm serve, and use --vllm_mode server"
# Each is accepted with the value given here, and with those that mean "off".
REFUSED: dict[str, Foreign] = {
    **refused(_TEMPLATE, template=None, agent_template=None, reward_template=None, response_prefix=None),
    **refused(_TEMPLATE, template_backend="jinja"),
    **refused("for prompts as plain text, use trunkline grpo", use_chat_template=True),
    **refused("names are looked up on the Hugging Face Hub, never on ModelScope", use_hf=True),
    **refused("sample with the built-in sampler or with vLLM", use_lmdeploy=False),
    **refused("a grammar is not applied; use a format reward", structured_outputs_regex=None),
    **refused(_SERVE, vllm_pipeline_parallel_size=1, vllm_data_parallel_size=1, vllm_enable_expert_parallel=False),
    **refused(_SERVE, vllm_quantization=None, vllm_engine_kwargs=None, vllm_speculative_config=None),
    **refused(_SERVE, vllm_reasoning_parser=None),
    **refused("completions are sampled", num_beams=1),
    **refused("only data is parallel", sequence_parallel_size=1, deepspeed_autotp_size=None),
    **refused("each rank has one device; shard with --deepspeed zero3 or --fsdp", device_map=None, max_memory=None),
    **refused("weights are sharded over all ranks", zero_hpz_partition_size=None),
    **refused("ranks are started by torchrun", use_ray=False),
    **refused("rows are always packed exactly, and a step counts prompts", packing=False, packing_length=None),
    **refused("exactly the sampled tokens are trained, in every turn", loss_scale="default"),
    **refused("write a --multi_turn_scheduler", multi_turn_func=None, gym_env=None, use_gym_env=False),
    **refused("write a --multi_turn_scheduler", context_manager=None),
    **refused("adapters come from PEFT", tuner_backend="peft", use_swift_lora=False),
    **refused("an adapter's weights are float32", lora_dtype="float32"),
    **refused("pass a peft_config to GRPOTrainer", init_weights=True, target_parameters=None),
    **refused("pass such an optimizer to GRPOTrainer", optimizer=None, lorap_lr_ratio=None, use_galore=False),
    **refused(
        "freeze the weights in Python, and pass the model to GRPOTrainer",
        freeze_llm=False,
        freeze_parameters=None,
        freeze_parameters_ratio=0,
        freeze_parameters_regex=None,
        trainable_parameters=None,
        trainable_parameters_regex=None,
        lisa_activated_layers=0,
    ),
    **refused("use --model_init_kwargs", model_kwargs=None, rope_scaling=None, max_model_len=None),
    **refused("add them to the model and save it first", new_special_tokens=None),
    **refused("there is no registry of models or data sets", custom_register_path=None, custom_dataset_info=None),
    **refused("give the rows themselves to --dataset", cached_dataset=None, cached_val_dataset=None),
    **refused("data sets are joined whole; weight them with name#count", interleave_prob=None),
    **refused("choose among columns with --columns", disable_auto_column_mapping=False),
    **refused("name the adapter's folder as the reward model", reward_adapters=None),
    **refused("download that revision, and name its folder", reward_model_revision=None, ref_model_revision=None),
    **refused("there is no teacher or supervised term", teacher_model=None, teacher_model_server=None),
    **refused("there is no teacher or supervised term", chord_sft_dataset=None, sft_alpha=0),
    **refused("use --val_dataset or trunkline eval", eval_use_evalscope=False, predict_with_generate=False),
    **refused("give the checkpoint as --model or --adapters", resume_only_model=False),
    **refused("options are never read from a checkpoint", load_args=False, load_data_args=False),
    **refused("use --num_train_epochs or --max_steps", max_epochs=None, early_stop_interval=None),
    **refused("checkpoints are plain folders", create_checkpoint_symlink=False, use_flash_ckpt=False),
    **refused("pass callbacks to GRPOTrainer", callbacks=None),
}

MISSING_REWARDS = {"math": "use accuracy, which also reads a boxed answer", "toolbench": "write it as a plugin"}
