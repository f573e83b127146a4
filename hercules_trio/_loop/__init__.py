"""One run: plan, act, observe."""
