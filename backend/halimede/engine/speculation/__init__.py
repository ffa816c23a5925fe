"""Speculation: proposers guess a sequence's next tokens, and one step of the model checks them all.

The runner draws each position as it would have anyway, and a draft token stands only if the two agree. So drafts
change the speed and never the output.
"""
