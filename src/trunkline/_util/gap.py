"""The gap between the log-probs of sampler and trainer, which every rollout measures, in nats a token."""

GAP = "sampling/sampling_logp_difference"  # the metrics' prefix
STOPPING_GAP = {"float32": 5e-3, "float16": 0.1, "bfloat16": 0.5}  # for the built-in sampler; far above rounding
