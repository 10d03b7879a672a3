"""FlashAttention: its kernel, its tiling, and the matcher that finds attention however a model spells it."""
