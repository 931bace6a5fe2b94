"""Where trlX programs import the SFT and RFT configs from."""
