"""Of FlashAttention-2's layers, the rotary embedding."""
