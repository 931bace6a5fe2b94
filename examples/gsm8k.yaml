# GRPO on GSM8K, with dynamic sampling and evaluation on the test split.
#
#   trunkline grpo --config examples/gsm8k.yaml
#   trunkline eval --config examples/gsm8k.yaml --model runs/gsm8k --baseline HuggingFaceTB/SmolLM2-360M-Instruct
#
# For local files with the columns question and answer, add --eval_dataset gsm8k/test.jsonl to both commands,
# and --dataset gsm8k/train.jsonl to the first.
#
# The settings are a starting point, and are not tuned.
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/gsm8k

# The question becomes the user's turn. The answer becomes `solution`, and accuracy reads the number after its ####.
dataset: openai/gsm8k:main
eval_dataset: openai/gsm8k:main
reward_funcs: accuracy

num_generations: 8
prompts_per_step: 16
max_completion_length: 320
temperature: 0.8

# On most questions, all eight completions of a small model are wrong. Such a group has no gradient, so replace it.
dynamic_sample: true
max_resample_times: 3
mask_truncated_completions: true

learning_rate: 3.0e-6
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
max_steps: 300
logging_steps: 1

eval_on_start: true
eval_strategy: steps
eval_steps: 50
num_generations_eval: 1
save_steps: 50
save_total_limit: 2
