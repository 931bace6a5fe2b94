"""Where trlX programs import the PPO and ILQL configs from."""
