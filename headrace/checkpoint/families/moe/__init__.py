"""The families in which every layer has attention, and most have a mixture of experts."""
