"""What a model, a tool and a policy are."""
