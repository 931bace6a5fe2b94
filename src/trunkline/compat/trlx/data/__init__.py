"""trlX's configs, under the module names that its programs import."""
