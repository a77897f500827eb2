"""From activations and gradients to scores and a verdict. No model runs here."""
