"""From a call to a finished run: the settings, the recipes and the loop."""
