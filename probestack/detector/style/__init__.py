"""Restate a given answer in the model's own style, so that a detector judges only its fact."""
