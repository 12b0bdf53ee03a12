"""Context ablation ("Why here?"): which parts of the context drive a step."""
