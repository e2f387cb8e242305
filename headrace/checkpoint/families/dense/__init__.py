"""The families in which every layer has attention and, as a rule, a plain MLP."""
