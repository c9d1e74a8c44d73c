"""The ops of TF-Text."""
