"""From activations and gradients to figures and a verdict. No model runs here."""
