"""Accuracy on MMLU, C-Eval and GSM8K."""
