"""What the local judge reads with: small pretrained models, and rules for English."""
