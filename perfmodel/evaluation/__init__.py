"""Training and scoring whole models, beside baselines."""
