"""Run folders: reading them, and writing them so that no crash loses one."""
